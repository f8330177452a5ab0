// A kernel's place and time in its stream. kernels.cpp does its arithmetic.
#include "launch.h"
#include "races.h"

#include <cstdio>

namespace simgpu {
namespace {

constexpr int LAUNCH_QUEUE = 1024;        // The host blocks when it is this many kernels ahead of the device.
constexpr double CYCLES_PER_SECOND = 1e9; // for torch.cuda._sleep

Stream &stream_of(StreamHandle stream) { return Stream::of(stream.handle, stream.device); }

void occupy(Stream &stream, double seconds) {
    counters().kernels++;
    stream.enqueue({.finish_time = [seconds](double start) { return start + seconds; }});
}

int refuse_real_kernel() {
    fputs("simgpu: a real kernel was launched, which cannot run here\n", stderr);
    return simgpu_set_last_error(NOT_SUPPORTED);
}

} // namespace

StreamHandle (*current_stream)() = nullptr;

void begin_kernel(StreamHandle handle, const std::string &name, const std::vector<Range> &used) {
    static const double seconds = simgpu_machine_setting("kernel_us") / 1e6;
    Lock lock;
    Stream &stream = stream_of(handle);
    if (seconds)
        sleep_until(lock, stream.busy_until() - LAUNCH_QUEUE * seconds);
    for (Range range : used)
        if (report_race(stream, range, name))
            break;
    occupy(stream, seconds);
    stream.execute_all(lock);
}

void end_kernel(StreamHandle handle, const std::string &name, const std::vector<Range> &written) {
    Lock lock;
    for (Range range : written)
        note_write(stream_of(handle), range, name);
}

void order_streams(StreamHandle earlier, StreamHandle later) {
    Lock lock;
    stream_of(later).wait_for(stream_of(earlier).record());
}

void synchronize_stream(StreamHandle handle) {
    Lock lock;
    stream_of(handle).synchronize(lock);
}

// A real kernel must never seem to have run.
extern "C" int __cudaPushCallConfiguration() { return refuse_real_kernel(); }
extern "C" int cudaLaunchKernel() { return refuse_real_kernel(); }
extern "C" int cudaLaunchKernelExC() { return refuse_real_kernel(); }

} // namespace simgpu

// torch.cuda._sleep is no operator, so it is replaced by its symbol.
namespace at::cuda {
void sleep(long cycles) {
    simgpu_need_context();
    simgpu::StreamHandle stream = simgpu::current_stream();
    simgpu::Lock lock;
    simgpu::occupy(simgpu::stream_of(stream), cycles / simgpu::CYCLES_PER_SECOND);
}
} // namespace at::cuda
