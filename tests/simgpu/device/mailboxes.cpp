#include "mailboxes.h"

#include <cstdio>
#include <cstdlib>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace simgpu {
namespace {

constexpr int POLL_MICROSECONDS = 1000;
constexpr size_t FILE_BLOCK = 4096;

struct Header {
    double time;
    long long purpose;
    size_t size;
};

long check(long result) {
    if (result < 0) {
        perror("simgpu: a mailbox of NCCL");
        abort();
    }
    return result;
}

std::string path_of(const std::string &name, int sender, int receiver) {
    return getenv("SIMGPU_NCCL") + ("/" + name + "-from-" + std::to_string(sender) + "-to-" + std::to_string(receiver));
}

int open_file(const std::string &path) { return check(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)); }

void append(int file, const void *data, size_t size) {
    for (size_t done = 0; done < size;)
        done += check(write(file, static_cast<const char *>(data) + done, size - done));
}

void read_at(int file, size_t offset, void *data, size_t size) {
    for (size_t done = 0; done < size;)
        done += check(pread(file, static_cast<char *>(data) + done, size - done, offset + done));
}

size_t size_of(int file) {
    struct stat status;
    check(fstat(file, &status));
    return status.st_size;
}

} // namespace

Mailboxes::Mailboxes(const std::string &name, int rank, int ranks) {
    for (int peer = 0; peer < ranks; peer++) {
        outboxes_.push_back(open_file(path_of(name, rank, peer)));
        inboxes_.push_back({open_file(path_of(name, peer, rank))});
        send(peer, {});
    }
    for (int peer = 0; peer < ranks; peer++) {
        receive(peer);
        unlink(path_of(name, peer, rank).c_str());
    }
}

void Mailboxes::send(int peer, const Message &message) {
    Header header{message.time, message.purpose, message.bytes.size()};
    append(outboxes_[peer], &header, sizeof header);
    append(outboxes_[peer], message.bytes.data(), message.bytes.size());
}

std::optional<Message> Mailboxes::try_receive(int peer) {
    Inbox &inbox = inboxes_[peer];
    size_t available = size_of(inbox.file) - inbox.offset;
    Header header;
    if (available < sizeof header)
        return std::nullopt;
    read_at(inbox.file, inbox.offset, &header, sizeof header);
    if (available < sizeof header + header.size)
        return std::nullopt;
    Message message{header.time, header.purpose, std::string(header.size, '\0')};
    read_at(inbox.file, inbox.offset + sizeof header, message.bytes.data(), header.size);

    size_t first_block = inbox.offset / FILE_BLOCK;
    inbox.offset += sizeof header + header.size;
    if (size_t read_blocks = inbox.offset / FILE_BLOCK - first_block) // Their disk space is given back.
        fallocate(inbox.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, first_block * FILE_BLOCK,
                  read_blocks * FILE_BLOCK);
    return message;
}

Message Mailboxes::receive(int peer) {
    while (true) {
        if (std::optional<Message> message = try_receive(peer))
            return *message;
        usleep(POLL_MICROSECONDS);
    }
}

} // namespace simgpu
