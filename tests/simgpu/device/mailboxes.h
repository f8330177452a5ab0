// Messages between the ranks of one communicator, which may be in different network and process namespaces.
//
// Each ordered pair of ranks has a file to which the sender appends. Its name is removed as soon as both have opened
// it, so the file goes with the processes, however they end.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace simgpu {

struct Message {
    double time = 0;       // at which the sender's stream reached the operation
    long long purpose = 0; // The same in all ranks' messages for one collective.
    std::string bytes = {};
};

class Mailboxes {
  public:
    // Blocks until all ranks have opened the mailboxes of this name.
    Mailboxes(const std::string &name, int rank, int ranks);

    // It never waits for the receiver. A rank may send to itself.
    void send(int peer, const Message &message);
    std::optional<Message> try_receive(int peer);
    Message receive(int peer);

  private:
    struct Inbox {
        int file;
        size_t offset = 0;
    };

    std::vector<int> outboxes_;
    std::vector<Inbox> inboxes_;
};

} // namespace simgpu
