// What all parts of the simulated device share: the runtime's error codes, one lock, and the counters.
#pragma once

#include <cstddef>
#include <mutex>

extern "C" {
// These are defined in cudart.c.
int cudaGetDevice(int *ordinal);
int simgpu_need_context(void);                         // Makes a context if this thread has none.
int simgpu_set_last_error(int error);                  // Returns the error.
int simgpu_charge_memory(int ordinal, long long size); // Adds to what a GPU shows as used. A negative size frees.
long long simgpu_machine_setting(const char *key);
}

// Leaves a function of the CUDA runtime if `call` gives an error.
#define TRY(call)                                 \
    do {                                          \
        if (int error_ = (call))                  \
            return simgpu_set_last_error(error_); \
    } while (0)

// Leaves a function of the CUDA runtime with `error` unless the condition holds.
#define REQUIRE(condition, error) TRY((condition) ? simgpu::SUCCESS : (error))

namespace simgpu {

enum Error {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
};

// A run of bytes, in device or in host memory.
struct Range {
    const char *start;
    size_t size;

    const char *end() const { return start + size; }
};

// Torch calls the runtime while the process exits, so no state of the device is ever destroyed.
template <class State> State &singleton() {
    static State *state = new State;
    return *state;
}

// One lock guards all state. The entry points take it, and every other function expects it to be held.
struct Lock : std::unique_lock<std::mutex> {
    Lock() : unique_lock(singleton<std::mutex>()) {}
};

inline int current_device() {
    int ordinal = 0;
    cudaGetDevice(&ordinal);
    return ordinal;
}

// What this process has done. Tests read it through simgpu_counters(), so keep tests/support/sim.py in step.
struct Counters {
    long long synchronizations = 0; // waits of the host for work that it had not yet seen finished
    long long kernels = 0;
    long long copies_to_host = 0;
    long long bytes_to_host = 0;
    long long copies_to_device = 0;
    long long bytes_to_device = 0;
    long long pinned_bytes = 0;
    long long races = 0;
};

inline Counters &counters() { return singleton<Counters>(); }

} // namespace simgpu
