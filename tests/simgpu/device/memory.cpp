// The CUDA runtime's calls for device memory, pinned memory and copies.
#include "memory.h"
#include "races.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <vector>

namespace simgpu {
namespace {

// Device pointers lie in an arena that is never accessible. Their bytes are ARENA_SIZE further on.
constexpr size_t ARENA_SIZE = 64ULL << 30;
constexpr size_t DEVICE_PAGE = 2 << 20;
constexpr size_t HOST_PAGE = 4096;

enum CopyKind { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE, INFER_KIND };
enum MemoryType { UNREGISTERED_MEMORY, HOST_MEMORY, DEVICE_MEMORY };

struct PointerAttributes {
    int type;
    int device;
    const void *device_pointer;
    const void *host_pointer;
};

struct Block {
    size_t size;
    int device;
};

// Blocks of memory by their start.
struct Blocks : std::map<const char *, Block> {
    const Block *containing(const void *pointer, size_t size = 1) const {
        const char *start = static_cast<const char *>(pointer);
        auto next = upper_bound(start);
        if (next == begin())
            return nullptr;
        auto &[block_start, block] = *std::prev(next);
        return start + size <= block_start + block.size ? &block : nullptr;
    }

    bool overlaps(Range range) const {
        auto next = lower_bound(range.start);
        return containing(range.start) || (next != end() && next->first < range.end());
    }
};

// One direction of a GPU's connection to the host. The copies of all streams share its rate.
class Link {
  public:
    // Takes the time that earlier copies have left free from `start` on. Returns when the copy ends.
    double transfer(double start, size_t size) {
        static const double bytes_per_second = 1e6 * simgpu_machine_setting("link_mbps");
        if (!bytes_per_second)
            return start;
        double end = start + size / bytes_per_second;
        auto busy = busy_.lower_bound(start);
        while (busy != busy_.end() && busy->second < end) {
            auto [busy_end, busy_start] = *busy;
            end += busy_end - std::max(busy_start, start);
            start = std::min(start, busy_start);
            busy = busy_.erase(busy);
        }
        busy_[end] = start;
        return end;
    }

  private:
    std::map<double, double> busy_; // The start of each busy period, by its end.
};

struct Memory {
    char *arena = nullptr;
    Blocks allocated;
    Blocks pinned;
    std::map<int, Link> to_host, to_device; // by device
};

Memory &memory() { return singleton<Memory>(); }

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

char *reserve_arena() {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *mapping = mmap(nullptr, 2 * ARENA_SIZE + DEVICE_PAGE, PROT_NONE, flags, -1, 0);
    if (mapping == MAP_FAILED)
        return nullptr;
    char *arena = reinterpret_cast<char *>(round_up(reinterpret_cast<size_t>(mapping), DEVICE_PAGE));
    madvise(arena + ARENA_SIZE, ARENA_SIZE, MADV_DONTFORK); // A forked child has no GPU.
    return arena;
}

// The first gap that fits, or null. An unused page follows each block, so that an overrun faults.
const char *find_room(size_t size) {
    if (!memory().arena && !(memory().arena = reserve_arena()))
        return nullptr;
    const char *candidate = memory().arena;
    for (auto &[start, block] : memory().allocated) {
        if (candidate + size + DEVICE_PAGE <= start)
            break;
        candidate = start + block.size + DEVICE_PAGE;
    }
    return candidate + size <= memory().arena + ARENA_SIZE ? candidate : nullptr;
}

void copy_or_poison(void *to, const void *from, size_t size, bool raced) {
    if (raced)
        memset(to, POISON, size);
    else
        memmove(to, from, size);
}

void copy_to_host(Lock &lock, Stream &stream, void *to, Range from) {
    counters().copies_to_host++;
    counters().bytes_to_host += from.size;
    bool raced = report_race(stream, from, "a copy to the host");
    auto in_flight = std::make_shared<std::vector<char>>();
    stream.enqueue({
        .finish_time = [=, device = stream.device](double start) {
            return memory().to_host[device].transfer(start, from.size);
        },
        .execute = [=] { in_flight->assign(device_bytes(from.start), device_bytes(from.start) + from.size); },
        .show_to_host = [=] { copy_or_poison(to, in_flight->data(), from.size, raced); },
    });
    if (!memory().pinned.containing(to)) // A copy into pageable memory is never asynchronous.
        stream.synchronize(lock);
}

void copy_to_device(Stream &stream, Range to, const char *from) {
    counters().copies_to_device++;
    counters().bytes_to_device += to.size;
    // The driver reads pageable memory before the call returns, and pinned memory only when the copy runs.
    std::shared_ptr<std::vector<char>> staged;
    if (!memory().pinned.containing(from))
        staged = std::make_shared<std::vector<char>>(from, from + to.size);
    stream.enqueue({
        .finish_time = [=, device = stream.device](double start) {
            return memory().to_device[device].transfer(start, to.size);
        },
        .execute = [=] { memcpy(device_bytes(to.start), staged ? staged->data() : from, to.size); },
    });
    note_write(stream, to, "a copy to the device");
}

void copy_within_device(Stream &stream, Range to, Range from) {
    bool raced = report_race(stream, from, "a copy within the device");
    stream.enqueue({
        .execute = [=] { copy_or_poison(device_bytes(to.start), device_bytes(from.start), to.size, raced); },
    });
    note_write(stream, to, "a copy within the device");
}

// A copy must not run past the end of an allocation, nor past that of a registration in which it starts.
bool is_valid_for_copy(Range range) {
    if (device_bytes(range.start))
        return memory().allocated.containing(range.start, range.size);
    return !memory().pinned.containing(range.start) || memory().pinned.containing(range.start, range.size);
}

CopyKind kind_of_copy(const void *to, const void *from) {
    if (device_bytes(from))
        return device_bytes(to) ? DEVICE_TO_DEVICE : DEVICE_TO_HOST;
    return device_bytes(to) ? HOST_TO_DEVICE : HOST_TO_HOST;
}

} // namespace

char *device_bytes(const void *pointer) {
    const char *address = static_cast<const char *>(pointer), *arena = memory().arena;
    bool on_device = arena && address >= arena && address < arena + ARENA_SIZE;
    return on_device ? const_cast<char *>(address) + ARENA_SIZE : nullptr;
}

extern "C" {

int cudaMalloc(const void **out, size_t size) {
    TRY(simgpu_need_context());
    Lock lock;
    size = round_up(std::max<size_t>(size, 1), DEVICE_PAGE);
    const char *start = find_room(size);
    REQUIRE(start, OUT_OF_MEMORY);
    TRY(simgpu_charge_memory(current_device(), size));
    mprotect(device_bytes(start), size, PROT_READ | PROT_WRITE);
    memset(device_bytes(start), POISON, size);
    memory().allocated[start] = {size, current_device()};
    *out = start;
    return SUCCESS;
}

int cudaFree(const char *start) {
    TRY(simgpu_need_context());
    if (!start)
        return SUCCESS;
    Lock lock;
    REQUIRE(memory().allocated.contains(start), INVALID_VALUE);
    Block block = memory().allocated[start];
    synchronize_device(lock, block.device);
    memory().allocated.erase(start);
    madvise(device_bytes(start), block.size, MADV_DONTNEED);
    mprotect(device_bytes(start), block.size, PROT_NONE);
    return simgpu_charge_memory(block.device, -static_cast<long long>(block.size));
}

int cudaHostRegister(const char *start, size_t size, unsigned flags) {
    TRY(simgpu_need_context());
    Lock lock;
    REQUIRE(start && size, INVALID_VALUE);
    REQUIRE(!memory().pinned.overlaps({start, size}), ALREADY_REGISTERED);
    memory().pinned[start] = {size, current_device()};
    counters().pinned_bytes += size;
    return SUCCESS;
}

int cudaHostUnregister(const char *start) {
    Lock lock;
    REQUIRE(memory().pinned.contains(start), NOT_REGISTERED);
    Block block = memory().pinned[start];
    synchronize_device(lock, block.device);
    memory().pinned.erase(start);
    counters().pinned_bytes -= block.size;
    return SUCCESS;
}

int cudaHostAlloc(char **out, size_t size, unsigned flags) {
    size = round_up(std::max<size_t>(size, 1), HOST_PAGE);
    *out = static_cast<char *>(aligned_alloc(HOST_PAGE, size));
    REQUIRE(*out, OUT_OF_MEMORY);
    return cudaHostRegister(*out, size, 0);
}

int cudaFreeHost(char *start) {
    TRY(cudaHostUnregister(start));
    free(start);
    return SUCCESS;
}

int cudaPointerGetAttributes(PointerAttributes *out, const void *pointer) {
    constexpr int NO_DEVICE = -2;
    TRY(simgpu_need_context());
    Lock lock;
    if (const Block *block = memory().allocated.containing(pointer))
        *out = {DEVICE_MEMORY, block->device, pointer, nullptr};
    else if (const Block *block = memory().pinned.containing(pointer))
        *out = {HOST_MEMORY, block->device, pointer, pointer};
    else
        *out = {UNREGISTERED_MEMORY, NO_DEVICE, nullptr, pointer};
    return SUCCESS;
}

int cudaMemcpyAsync(char *to, const char *from, size_t size, int kind, void *handle) {
    TRY(simgpu_need_context());
    if (!size)
        return SUCCESS;
    Lock lock;
    REQUIRE(is_valid_for_copy({to, size}) && is_valid_for_copy({from, size}), INVALID_VALUE);
    REQUIRE(kind == INFER_KIND || kind == kind_of_copy(to, from), INVALID_VALUE);
    Stream &stream = Stream::of(handle);
    switch (kind_of_copy(to, from)) {
    case DEVICE_TO_HOST:
        copy_to_host(lock, stream, to, {from, size});
        break;
    case HOST_TO_DEVICE:
        copy_to_device(stream, {to, size}, from);
        break;
    case DEVICE_TO_DEVICE:
        copy_within_device(stream, {to, size}, {from, size});
        break;
    default:
        stream.synchronize(lock);
        memmove(to, from, size);
    }
    return SUCCESS;
}

int cudaMemsetAsync(char *to, int value, size_t size, void *handle) {
    if (!size)
        return SUCCESS;
    Lock lock;
    REQUIRE(memory().allocated.containing(to, size), INVALID_VALUE);
    Stream &stream = Stream::of(handle);
    stream.enqueue({.execute = [=] { memset(device_bytes(to), value, size); }});
    note_write(stream, {to, size}, "a memset");
    return SUCCESS;
}

int cudaMemcpy(char *to, const char *from, size_t size, int kind) {
    TRY(cudaMemcpyAsync(to, from, size, kind, nullptr));
    Lock lock;
    Stream::of(nullptr).synchronize(lock);
    return SUCCESS;
}

int cudaMemset(char *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

} // extern "C"
} // namespace simgpu
