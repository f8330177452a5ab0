// NCCL's C interface, so that torch's own ProcessGroupNCCL runs, with its streams, watchdog and flight recorder.
//
// As within a real node, a collective whose peer is dead, absent or in another collective waits until it is aborted.
// An abort frees the stream, and leaves the output as it was.
#include "mailboxes.h"
#include "memory.h"
#include "races.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <random>
#include <utility>

namespace simgpu {
namespace {

enum Result { NCCL_SUCCESS = 0, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE = 5 };
enum Reduction { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };
enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, KINDS };

// Ranks exchange their bytes before the device's clock gets there, so that the host can run ahead of the device.
// They do not do so by more than this many seconds, and so a collective behind a hung kernel never starts.
constexpr double LOOKAHEAD_SECONDS = 3;

struct UniqueId {
    char name[128];
};

struct Communicator {
    std::string name;
    int rank;
    int size;
    Mailboxes collectives{name + "-collectives", rank, size};
    Mailboxes point_to_point{name + "-pairs", rank, size};
    Mailboxes set_up{name + "-set-up", rank, size};
    long launched = 0;
    long finished = 0; // Collectives finish in the order of their launch, whatever their streams.
    long splits = 0;
    bool aborted = false;
};

struct Bfloat16 {
    uint16_t bits;

    Bfloat16(float value) {
        uint32_t all = std::bit_cast<uint32_t>(value);
        uint32_t round_to_even = 0x7fff + (all >> 16 & 1);
        bits = value != value ? 0x7fc0 : (all + round_to_even) >> 16;
    }

    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Number> Number combine(Number left, Number right, Reduction reduction) {
    switch (reduction) {
    case PRODUCT:
        return left * right;
    case MAXIMUM:
        return std::max(left, right);
    case MINIMUM:
        return std::min(left, right);
    default:
        return left + right;
    }
}

// As in a ring, the rank with which a sum starts depends on the element's place in the buffer. So with three or more
// ranks, the layout of a buffer decides how its sums are rounded.
template <class Number> void reduce(char *out, const std::vector<Message> &inputs, size_t count, Reduction reduction) {
    size_t ranks = inputs.size();
    for (size_t index = 0; index < count; index++) {
        auto value_of = [&](size_t rank) { return reinterpret_cast<const Number *>(inputs[rank].bytes.data())[index]; };
        size_t first = index * ranks / count;
        Number total = value_of(first);
        for (size_t hop = 1; hop < ranks; hop++)
            total = combine(total, value_of((first + hop) % ranks), reduction);
        reinterpret_cast<Number *>(out)[index] = reduction == AVERAGE ? Number(total / Number(ranks)) : total;
    }
}

struct DataType {
    size_t size;
    decltype(&reduce<float>) reduce;
};

template <class Number> constexpr DataType TYPE{sizeof(Number), reduce<Number>};

// In the order of ncclDataType_t. The last two are the 8-bit floats, which can only be moved.
constexpr DataType DATA_TYPES[] = {
    TYPE<int8_t>,   TYPE<uint8_t>, TYPE<int32_t>, TYPE<uint32_t>, TYPE<int64_t>, TYPE<uint64_t>,
    TYPE<_Float16>, TYPE<float>,   TYPE<double>,  TYPE<Bfloat16>, {1, nullptr},  {1, nullptr},
};

// Every rank sends each other one what that needs, and the collective ends when all messages have come.
struct Collective {
    Kind kind;
    const char *input;
    char *output;
    size_t count; // of the elements that one rank gets from one other
    int data_type;
    Reduction reduction = SUM;
    int root = 0;
    Communicator *communicator = nullptr;

    long number = 0;
    bool has_sent = false;
    std::vector<Message> received = {}; // by rank

    size_t part_size() const { return count * DATA_TYPES[data_type].size; }
    bool reduces() const { return kind == ALL_REDUCE || kind == REDUCE || kind == REDUCE_SCATTER; }
    bool scatters() const { return kind == REDUCE_SCATTER || kind == ALL_TO_ALL; }
    long long purpose() const { return part_size() * KINDS + kind; }

    Range input_range() const {
        bool gives_nothing = kind == BROADCAST && communicator->rank != root;
        return {input, gives_nothing ? 0 : part_size() * (scatters() ? communicator->size : 1)};
    }

    Range output_range() const {
        bool gathers = kind == ALL_GATHER || kind == ALL_TO_ALL;
        bool gets_nothing = kind == REDUCE && communicator->rank != root;
        return {output, gets_nothing ? 0 : part_size() * (gathers ? communicator->size : 1)};
    }

    std::optional<double> try_exchange(double start) {
        if (communicator->aborted)
            return std::max(start, now());
        if (communicator->finished != number - 1 || start > now() + LOOKAHEAD_SECONDS)
            return std::nullopt;
        if (!std::exchange(has_sent, true))
            send_parts(start);
        if (!try_receive_parts())
            return std::nullopt;
        write_output();
        communicator->finished++;
        double end = std::ranges::max(received, {}, &Message::time).time;
        received.clear();
        return end;
    }

    void send_parts(double start) const {
        for (int peer = 0; peer < communicator->size; peer++) {
            Message message{start, purpose()};
            if (input_range().size)
                message.bytes.assign(device_bytes(input) + (scatters() ? peer * part_size() : 0), part_size());
            communicator->collectives.send(peer, message);
        }
    }

    bool try_receive_parts() {
        while (std::ssize(received) < communicator->size) {
            std::optional<Message> message = communicator->collectives.try_receive(received.size());
            if (!message)
                return false;
            received.push_back(std::move(*message));
        }
        return std::ranges::all_of(received, [&](const Message &message) { return message.purpose == purpose(); });
    }

    void write_output() const {
        if (!output_range().size)
            return;
        char *bytes = device_bytes(output);
        if (reduces())
            DATA_TYPES[data_type].reduce(bytes, received, count, reduction);
        else if (kind == BROADCAST)
            received[root].bytes.copy(bytes, part_size());
        else
            for (int rank = 0; rank < communicator->size; rank++)
                received[rank].bytes.copy(bytes + rank * part_size(), part_size());
    }
};

bool is_on_device(Range range) { return !range.size || device_bytes(range.start); }

int launch(Collective collective, Communicator *communicator, void *handle) {
    Lock lock;
    collective.communicator = communicator;
    if (!is_on_device(collective.input_range()) || !is_on_device(collective.output_range()))
        return NCCL_INVALID_ARGUMENT;
    if (collective.reduces() && (collective.reduction > AVERAGE || !DATA_TYPES[collective.data_type].reduce))
        return NCCL_INVALID_ARGUMENT;
    collective.number = ++communicator->launched;
    Stream &stream = Stream::of(handle);
    report_race(stream, collective.input_range(), "a collective");
    stream.enqueue({.try_exchange = [collective](double start) mutable { return collective.try_exchange(start); }});
    note_write(stream, collective.output_range(), "a collective");
    return NCCL_SUCCESS;
}

void launch_receive(Range to, int peer, Communicator *communicator, void *handle) {
    Lock lock;
    Stream &stream = Stream::of(handle);
    stream.enqueue({.try_exchange = [=](double start) -> std::optional<double> {
        if (communicator->aborted)
            return std::max(start, now());
        std::optional<Message> message = communicator->point_to_point.try_receive(peer);
        if (!message)
            return std::nullopt;
        message->bytes.copy(device_bytes(to.start), to.size);
        return std::max(start, message->time);
    }});
    note_write(stream, to, "a receive");
}

// Within ncclGroupStart and ncclGroupEnd, receives are queued after all sends, so that their order cannot deadlock.
struct Group {
    int depth = 0;
    std::vector<std::function<void()>> receives;
};

thread_local Group group;

} // namespace

extern "C" {

// Communicators. None is ever freed, since operations that are still queued point to it.

int ncclGetUniqueId(UniqueId *id) {
    std::random_device random;
    *id = {};
    snprintf(id->name, sizeof id->name, "%08x%08x", random(), random());
    return NCCL_SUCCESS;
}

int ncclCommInitRank(Communicator **out, int size, UniqueId id, int rank) {
    *out = new Communicator{id.name, rank, size};
    return NCCL_SUCCESS;
}

int ncclCommInitRankConfig(Communicator **out, int size, UniqueId id, int rank, void *config) {
    return ncclCommInitRank(out, size, id, rank);
}

int ncclCommInitRankScalable(Communicator **out, int size, int rank, int id_count, UniqueId *ids, void *config) {
    return ncclCommInitRank(out, size, ids[0], rank);
}

// The ranks of one color make a communicator, ordered by their keys. A negative color joins none.
int ncclCommSplit(Communicator *parent, int color, int key, Communicator **out, void *config) {
    for (int peer = 0; peer < parent->size; peer++)
        parent->set_up.send(peer, {.purpose = color, .bytes = std::to_string(key)});
    int rank = 0, size = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        Message theirs = parent->set_up.receive(peer);
        if (theirs.purpose == color) {
            size++;
            rank += std::pair(std::stoi(theirs.bytes), peer) < std::pair(key, parent->rank);
        }
    }
    std::string name = parent->name + "." + std::to_string(++parent->splits) + "." + std::to_string(color);
    *out = color < 0 ? nullptr : new Communicator{name, rank, size};
    return NCCL_SUCCESS;
}

int ncclCommAbort(Communicator *communicator) {
    Lock lock;
    if (communicator)
        communicator->aborted = true;
    return NCCL_SUCCESS;
}

int ncclCommFinalize(Communicator *) { return NCCL_SUCCESS; }

int ncclCommDestroy(Communicator *) { return NCCL_SUCCESS; }

int ncclCommGetAsyncError(Communicator *, int *out) {
    *out = NCCL_SUCCESS;
    return NCCL_SUCCESS;
}

int ncclCommCount(Communicator *communicator, int *out) {
    *out = communicator->size;
    return NCCL_SUCCESS;
}

int ncclCommUserRank(Communicator *communicator, int *out) {
    *out = communicator->rank;
    return NCCL_SUCCESS;
}

const char *ncclGetLastError(Communicator *) { return ""; }

// The real library would crash on one of the rig's communicators, so what is not simulated is refused.
int ncclRedOpCreatePreMulSum() { return NCCL_INVALID_USAGE; }
int ncclCommRegister() { return NCCL_INVALID_USAGE; }
int ncclCommWindowRegister() { return NCCL_INVALID_USAGE; }
int ncclCommShrink() { return NCCL_INVALID_USAGE; }

// Collectives

int ncclAllReduce(const char *in, char *out, size_t count, int type, Reduction op, Communicator *comm, void *stream) {
    return launch({ALL_REDUCE, in, out, count, type, op}, comm, stream);
}

int ncclReduce(const char *in, char *out, size_t count, int type, Reduction op, int root, Communicator *comm,
               void *stream) {
    return launch({REDUCE, in, out, count, type, op, root}, comm, stream);
}

int ncclReduceScatter(const char *in, char *out, size_t count, int type, Reduction op, Communicator *comm,
                      void *stream) {
    return launch({REDUCE_SCATTER, in, out, count, type, op}, comm, stream);
}

int ncclAllGather(const char *in, char *out, size_t count, int type, Communicator *comm, void *stream) {
    return launch({ALL_GATHER, in, out, count, type}, comm, stream);
}

int ncclAlltoAll(const char *in, char *out, size_t count, int type, Communicator *comm, void *stream) {
    return launch({ALL_TO_ALL, in, out, count, type}, comm, stream);
}

int ncclBroadcast(const char *in, char *out, size_t count, int type, int root, Communicator *comm, void *stream) {
    return launch({BROADCAST, in, out, count, type, SUM, root}, comm, stream);
}

int ncclBcast(char *buffer, size_t count, int type, int root, Communicator *comm, void *stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// Sending and receiving

int ncclGroupStart() {
    group.depth++;
    return NCCL_SUCCESS;
}

int ncclGroupEnd() {
    if (--group.depth == 0)
        for (const auto &launch_deferred : std::exchange(group.receives, {}))
            launch_deferred();
    return NCCL_SUCCESS;
}

int ncclSend(const char *in, size_t count, int type, int peer, Communicator *communicator, void *handle) {
    Range from{in, count * DATA_TYPES[type].size};
    Lock lock;
    Stream &stream = Stream::of(handle);
    report_race(stream, from, "a send");
    stream.enqueue({.try_exchange = [=](double start) {
        communicator->point_to_point.send(peer, {.time = start, .bytes = {device_bytes(from.start), from.size}});
        return start;
    }});
    return NCCL_SUCCESS;
}

int ncclRecv(char *out, size_t count, int type, int peer, Communicator *communicator, void *stream) {
    ncclGroupStart();
    group.receives.push_back([=] { launch_receive({out, count * DATA_TYPES[type].size}, peer, communicator, stream); });
    return ncclGroupEnd();
}

} // extern "C"
} // namespace simgpu
