// The streams' queues, and the CUDA runtime's calls for streams and events.
#include "streams.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

namespace simgpu {
namespace {

constexpr size_t LAST_SPECIAL_HANDLE = 2; // after the null stream come cudaStreamLegacy and cudaStreamPerThread
constexpr unsigned EVENT_DISABLE_TIMING = 2;
constexpr double SHORTEST_PAUSE = 20e-6, LONGEST_PAUSE = 2e-3; // between two looks for a collective's peers

struct Streams {
    std::vector<Stream *> all;
    std::vector<Stream *> waiting;    // those with operations that are not scheduled, so that idle ones cost nothing
    std::map<int, Stream *> defaults; // by device
};

struct Event {
    unsigned flags;
    std::shared_ptr<Marker> marker = {}; // null until the event is recorded
};

} // namespace

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void sleep_until(Lock &lock, double time) {
    if (time <= now())
        return;
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::duration<double>(time - now()));
    lock.lock();
}

Stream &Stream::create(int device, int priority) {
    return *singleton<Streams>().all.emplace_back(new Stream(device, priority));
}

Stream &Stream::of(void *handle, int device) {
    if (reinterpret_cast<size_t>(handle) > LAST_SPECIAL_HANDLE)
        return *static_cast<Stream *>(handle);
    Stream *&stream = singleton<Streams>().defaults[device];
    if (!stream)
        stream = &create(device, 0);
    return *stream;
}

void Stream::enqueue(Operation operation) {
    operation.queued_at = now();
    if (std::vector<Stream *> &waiting = singleton<Streams>().waiting; !std::count(waiting.begin(), waiting.end(), this))
        waiting.push_back(this);
    pending_.push_back(std::move(operation));
    schedule_all_streams();
}

std::shared_ptr<Marker> Stream::record() {
    auto marker = std::make_shared<Marker>(Marker{this, size() + 1, follows_, std::nullopt});
    marker->follows[this] = marker->position;
    enqueue({.finish_time = [marker](double start) { return marker->time.emplace(start); }});
    return marker;
}

void Stream::wait_for(const std::shared_ptr<Marker> &marker) {
    for (auto [stream, position] : marker->follows)
        follows_[stream] = std::max(follows_[stream], position);
    enqueue({.waits_for = marker});
}

bool Stream::is_ordered_after(const Stream &other, size_t position) const {
    if (&other == this || position <= other.observed_)
        return true;
    auto waited = follows_.find(&other);
    return waited != follows_.end() && position <= waited->second;
}

// One stream's progress may release another, and a peer may be waiting for a collective on any of them.
void Stream::schedule_all_streams() {
    std::vector<Stream *> &waiting = singleton<Streams>().waiting;
    for (bool progressed = true; progressed;) {
        progressed = false;
        for (size_t index = 0; index < waiting.size(); index++)
            while (waiting[index]->schedule_next())
                progressed = true;
    }
    std::erase_if(waiting, [](Stream *stream) { return stream->scheduled_ == stream->size(); });
}

bool Stream::schedule_next() {
    if (scheduled_ == size())
        return false;
    Operation &operation = pending_[scheduled_ - observed_];
    double start = std::max(clock_, operation.queued_at);
    if (operation.waits_for) {
        if (!operation.waits_for->time)
            return false;
        start = std::max(start, *operation.waits_for->time);
    }
    if (operation.try_exchange) {
        execute_up_to(scheduled_);
        std::optional<double> end = operation.try_exchange(start);
        if (!end)
            return false;
        clock_ = *end;
    } else {
        clock_ = operation.finish_time ? operation.finish_time(start) : start;
    }
    scheduled_++;
    return true;
}

void Stream::wait_until_scheduled(Lock &lock, size_t position) {
    for (double pause = SHORTEST_PAUSE; scheduled_ < position; pause = std::min(2 * pause, LONGEST_PAUSE)) {
        sleep_until(lock, now() + pause);
        schedule_all_streams();
    }
}

void Stream::execute_up_to(size_t position) {
    while (executed_ < position) {
        Operation &operation = pending_[executed_ - observed_];
        if (operation.waits_for)
            operation.waits_for->stream->execute_up_to(operation.waits_for->position);
        if (operation.execute)
            operation.execute();
        executed_++;
    }
}

void Stream::observe_up_to(size_t position) {
    execute_up_to(position);
    while (observed_ < position) {
        Operation operation = std::move(pending_.front());
        pending_.pop_front();
        observed_++;
        if (operation.waits_for)
            operation.waits_for->stream->observe_up_to(operation.waits_for->position);
        if (operation.show_to_host)
            operation.show_to_host();
    }
}

void Stream::execute_all(Lock &lock) {
    size_t position = size();
    wait_until_scheduled(lock, position);
    execute_up_to(position);
}

void Stream::synchronize(Lock &lock) {
    if (!pending_.empty())
        simgpu::synchronize(lock, record());
}

void synchronize(Lock &lock, std::shared_ptr<Marker> marker) {
    Stream &stream = *marker->stream;
    if (marker->position <= stream.observed_)
        return;
    counters().synchronizations++;
    stream.wait_until_scheduled(lock, marker->position);
    sleep_until(lock, *marker->time);
    stream.observe_up_to(marker->position);
}

void synchronize_device(Lock &lock, int device) {
    // A stream that waits for all others makes this one synchronization. Each thread has its own.
    thread_local std::map<int, Stream *> joiners;
    Stream *&joiner = joiners[device];
    if (!joiner)
        joiner = &Stream::create(device, 0);
    for (Stream *stream : singleton<Streams>().all)
        if (stream->device == device && !joiner->is_ordered_after(*stream, stream->size()))
            joiner->wait_for(stream->record());
    joiner->synchronize(lock);
}

bool has_finished(const Marker &marker) {
    Stream::schedule_all_streams();
    if (!marker.time || now() < *marker.time)
        return false;
    marker.stream->observe_up_to(marker.position);
    return true;
}

extern "C" {

const Counters *simgpu_counters() { return &counters(); }

int cudaDeviceSynchronize() {
    TRY(simgpu_need_context());
    Lock lock;
    synchronize_device(lock, current_device());
    return SUCCESS;
}

// Streams. Each behaves as if it were made with cudaStreamNonBlocking, as torch's are.

int cudaStreamCreateWithPriority(Stream **out, unsigned flags, int priority) {
    TRY(simgpu_need_context());
    Lock lock;
    *out = &Stream::create(current_device(), priority);
    return SUCCESS;
}

int cudaStreamCreateWithFlags(Stream **out, unsigned flags) { return cudaStreamCreateWithPriority(out, flags, 0); }

int cudaStreamDestroy(void *handle) { return SUCCESS; }

int cudaStreamGetPriority(void *handle, int *out) {
    Lock lock;
    *out = Stream::of(handle).priority;
    return SUCCESS;
}

int cudaStreamQuery(void *handle) {
    Lock lock;
    return has_finished(*Stream::of(handle).record()) ? SUCCESS : NOT_READY;
}

int cudaStreamSynchronize(void *handle) {
    TRY(simgpu_need_context());
    Lock lock;
    Stream::of(handle).synchronize(lock);
    return SUCCESS;
}

int cudaStreamWaitEvent(void *handle, Event *event, unsigned flags) {
    Lock lock;
    if (event->marker)
        Stream::of(handle).wait_for(event->marker);
    return SUCCESS;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) { return SUCCESS; }

int cudaStreamBeginCapture() { return simgpu_set_last_error(NOT_SUPPORTED); }

// Events. One that was never recorded counts as finished.

int cudaEventCreateWithFlags(Event **out, unsigned flags) {
    TRY(simgpu_need_context());
    *out = new Event{flags};
    return SUCCESS;
}

int cudaEventCreate(Event **out) { return cudaEventCreateWithFlags(out, 0); }

int cudaEventDestroy(Event *event) {
    Lock lock;
    delete event;
    return SUCCESS;
}

int cudaEventRecord(Event *event, void *handle) {
    Lock lock;
    event->marker = Stream::of(handle).record();
    return SUCCESS;
}

int cudaEventRecordWithFlags(Event *event, void *handle, unsigned flags) { return cudaEventRecord(event, handle); }

int cudaEventQuery(Event *event) {
    Lock lock;
    return !event->marker || has_finished(*event->marker) ? SUCCESS : NOT_READY;
}

int cudaEventSynchronize(Event *event) {
    Lock lock;
    if (event->marker)
        synchronize(lock, event->marker);
    return SUCCESS;
}

int cudaEventElapsedTime(float *milliseconds, Event *first, Event *last) {
    Lock lock;
    REQUIRE(first->marker && last->marker, INVALID_HANDLE);
    REQUIRE(!((first->flags | last->flags) & EVENT_DISABLE_TIMING), INVALID_HANDLE);
    REQUIRE(first->marker->stream->device == last->marker->stream->device, INVALID_HANDLE);
    REQUIRE(has_finished(*first->marker) && has_finished(*last->marker), NOT_READY);
    *milliseconds = 1000 * (*last->marker->time - *first->marker->time);
    return SUCCESS;
}

} // extern "C"
} // namespace simgpu
