#include "races.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <unistd.h>

namespace simgpu {
namespace {

struct Write {
    const char *end;
    const Stream *stream;
    size_t position;
    std::string operation;
};

// The last write to each part of device memory, by its start. No two overlap.
using Writes = std::map<const char *, Write>;

// Cuts the write that spans this address in two. Returns the first write from the address on.
Writes::iterator split_at(Writes &writes, const char *address) {
    auto next = writes.lower_bound(address);
    if (next == writes.begin() || std::prev(next)->second.end <= address)
        return next;
    Write &head = std::prev(next)->second;
    Write tail = head;
    head.end = address;
    return writes.emplace_hint(next, address, tail);
}

void report(const std::string &reader, const std::string &writer) {
    std::string line = "simgpu: race in process " + std::to_string(getpid()) + ": " + reader + " does not wait for " +
                       writer + " on another stream\n";
    counters().races++;
    fputs(line.c_str(), stderr);
    if (const char *file = getenv("SIMGPU_RACES"))
        std::ofstream(file, std::ios::app) << line;
}

} // namespace

void note_write(const Stream &stream, Range range, const std::string &operation) {
    if (!range.size)
        return;
    Writes &writes = singleton<Writes>();
    auto last = split_at(writes, range.end());
    writes.erase(split_at(writes, range.start), last);
    writes[range.start] = {range.end(), &stream, stream.size(), operation};
}

bool report_race(const Stream &stream, Range range, const std::string &operation) {
    if (!range.size)
        return false;
    Writes &writes = singleton<Writes>();
    for (auto one = split_at(writes, range.start); one != writes.end() && one->first < range.end(); ++one) {
        const Write &write = one->second;
        if (!stream.is_ordered_after(*write.stream, write.position)) {
            report(operation, write.operation);
            return true;
        }
    }
    return false;
}

} // namespace simgpu
