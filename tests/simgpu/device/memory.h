// Device memory. A device pointer faults when the host reads it, and its bytes lie elsewhere in host memory.
#pragma once

namespace simgpu {

// Fresh device memory holds this byte, and so does what a racing copy delivers. As a float it is NaN.
constexpr int POISON = 0xff;

// The bytes behind a device pointer, or null for any other pointer.
char *device_bytes(const void *pointer);

} // namespace simgpu
