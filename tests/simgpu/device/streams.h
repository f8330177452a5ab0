// Streams: queues of operations that run apart from the host.
//
// An operation passes three stages, each in the order of its stream.
//
//  1. It is scheduled as early as possible. That fixes the time at which the device finishes it.
//  2. It is executed as late as CUDA allows. That moves its bytes, so code that forgets to wait gets wrong ones.
//  3. It is observed when a synchronization or a query tells the host that it has finished. Only then does a copy
//     show in host memory.
#pragma once

#include "runtime.h"

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>

namespace simgpu {

class Stream;

// For each stream, a number of operations from its start.
using Positions = std::map<const Stream *, size_t>;

// A place in a stream, such as an event records.
struct Marker {
    Stream *stream;
    size_t position;
    Positions follows;          // all work that is finished when the marker is reached
    std::optional<double> time; // once the marker is scheduled
};

struct Operation {
    // Gives the end time for a start time. Without it, the operation takes no time.
    std::function<double(double start)> finish_time = {};
    // A collective has this instead. It is called until its peers have come, and then moves its bytes itself.
    std::function<std::optional<double>(double start)> try_exchange = {};
    std::function<void()> execute = {};
    std::function<void()> show_to_host = {};
    std::shared_ptr<Marker> waits_for = {};
    double queued_at = 0;
};

class Stream {
  public:
    const int device;
    const int priority;

    static Stream &create(int device, int priority);
    // The stream behind a cudaStream_t. The special handles name the default stream of `device`.
    static Stream &of(void *handle, int device = current_device());

    void enqueue(Operation operation);
    std::shared_ptr<Marker> record();
    void wait_for(const std::shared_ptr<Marker> &marker);

    // Executes all that is queued. It blocks only while a collective waits for its peers.
    void execute_all(Lock &lock);
    // Blocks the host until all that is queued has finished.
    void synchronize(Lock &lock);

    size_t size() const { return observed_ + pending_.size(); }
    double busy_until() const { return clock_; }
    // Whether an operation that is queued now starts after the first `position` operations of `other`.
    bool is_ordered_after(const Stream &other, size_t position) const;

    friend void synchronize(Lock &lock, std::shared_ptr<Marker> marker);
    friend bool has_finished(const Marker &marker);

  private:
    Stream(int device, int priority) : device(device), priority(priority) {}

    static void schedule_all_streams();
    bool schedule_next();
    void wait_until_scheduled(Lock &lock, size_t position);
    void execute_up_to(size_t position);
    void observe_up_to(size_t position);

    std::deque<Operation> pending_; // those that are not observed yet
    size_t scheduled_ = 0;
    size_t executed_ = 0;
    size_t observed_ = 0;
    double clock_ = 0; // when the last scheduled operation ends
    Positions follows_;
};

void synchronize(Lock &lock, std::shared_ptr<Marker> marker);
void synchronize_device(Lock &lock, int device);
bool has_finished(const Marker &marker);

// Times are seconds on the monotonic clock, which all processes share.
double now();
// Releases the lock meanwhile.
void sleep_until(Lock &lock, double time);

} // namespace simgpu
