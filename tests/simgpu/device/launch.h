// What kernels.cpp needs of the device. This header needs none of torch's, and kernels.cpp needs no other of the rig's.
#pragma once

#include "memory.h"
#include "runtime.h"

#include <string>
#include <vector>

namespace simgpu {

struct StreamHandle {
    int device;
    void *handle; // a cudaStream_t
};

// Executes all that precedes a kernel in its stream, and queues the kernel's time. The caller then runs it at once.
void begin_kernel(StreamHandle stream, const std::string &name, const std::vector<Range> &used);
void end_kernel(StreamHandle stream, const std::string &name, const std::vector<Range> &written);

// Makes what is queued on `later` from now on wait for all that is queued on `earlier`.
void order_streams(StreamHandle earlier, StreamHandle later);
void synchronize_stream(StreamHandle stream);

// Only torch knows which stream is current, so kernels.cpp sets this.
extern StreamHandle (*current_stream)();

} // namespace simgpu
