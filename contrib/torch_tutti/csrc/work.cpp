#include "work.hpp"

#include <c10/core/StreamGuard.h>
#include <cmath>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "python.hpp"
#include "threads.hpp"

namespace torch_tutti
{

std::unique_ptr<Span> Span::begin(const std::string &backend, const char *title,
                                  at::TensorList inputs)
{
    auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
    if (!callbacks)
        return nullptr;
    auto span = std::make_unique<Span>(std::move(*callbacks));
    std::vector<c10::IValue> values(inputs.begin(), inputs.end());
    span->record_._setAsync();
    span->record_.before(backend + ":" + title, &values);
    span->record_.invalidateInputs();
    return span;
}

Span::~Span()
{
    at::ThreadLocalStateGuard guard(thread_state_);
    record_.end();
}

// ---- Flight ----

Flight::~Flight()
{
    for (tutti_request_t *request : requests_)
        tutti_request_free(request);
}

void Flight::attach(tutti_call_t &how, std::shared_ptr<Watchdog> watchdog, bool is_collective)
{
    how.on_done = on_done;
    how.on_done_arg = this;
    std::lock_guard guard(lock_);
    pending_++;
    has_collective_ |= is_collective;
    watchdog_ = std::move(watchdog);
    watchdog_->open_calls++;
}

void Flight::accept(tutti_request_t *request)
{
    requests_.push_back(request);
}

void Flight::retract()
{
    std::lock_guard guard(lock_);
    pending_--;
    watchdog_->open_calls--;
}

void Flight::take_off()
{
    std::unique_lock guard(lock_);
    self_ = shared_from_this();
    count_down();
}

void Flight::on_done(tutti_status_t status, void *arg)
{
    auto *flight = static_cast<Flight *>(arg);
    std::unique_lock guard(flight->lock_);
    if (status < 0 && flight->failure_.empty()) {
        Watchdog &watchdog = *flight->watchdog_;
        flight->failure_ = watchdog.explain(status, tutti_last_error());
        if (flight->reporters_ > 0 || flight->future_)
            watchdog.note_report();
        else if (flight->on_gpu_ && (flight->has_collective_ || flight->has_consumer_))
            watchdog.note_bad_data(flight->failure_);
        else
            watchdog.note_unheard(flight->failure_);
    }
    flight->watchdog_->open_calls--;
    flight->count_down();
}

void Flight::count_down()
{
    if (--pending_ == 0 && waiters_ == 0)
        hand_over();
    changed_.notify_all();
}

// While the interpreter ends there are no threads for it, and it is left to whoever waits.
void Flight::hand_over()
{
    if (threads::run_soon([self = self_] { self->land(); }))
        self_.reset();
}

std::exception_ptr Flight::failure() const
{
    if (failure_.empty())
        return nullptr;
    return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, failure_));
}

void Flight::land()
{
    std::exception_ptr error = failure();
    if (error)
        epilogues.clear();
    try {
        at::AutoDispatchBelowADInplaceOrView below_autograd;
        for (const auto &epilogue : epilogues)
            epilogue();
    } catch (const std::exception &) {
        error = std::current_exception();
    }
    epilogues.clear();
    spans.clear();
    release_tensors();
    std::unique_lock guard(lock_);
    error_ = error;
    landed_ = true;
    auto future = future_;
    Tensors results = std::move(results_);
    changed_.notify_all();
    guard.unlock();
    if (!future)
        return;
    WithArithmetic for_callbacks(arithmetic_);
    if (error)
        future->setError(error);
    else
        future->markCompleted(c10::IValue(results));
}

void Flight::release_tensors()
{
    Tensors released;
    std::lock_guard guard(lock_);
    released.swap(kept);
}

bool Flight::wait(std::chrono::milliseconds timeout, bool reports)
{
    using Clock = std::chrono::steady_clock;
    using Seconds = std::chrono::duration<double>; // timedelta.max overflows the clock's own unit
    auto began = Clock::now();
    double limit = timeout.count() > 0 ? Seconds(timeout).count() : INFINITY;
    std::exception_ptr interruption;
    std::unique_lock guard(lock_);
    waiters_++;
    reporters_ += reports;
    for (size_t next = 0; pending_ > 0 && !interruption;) {
        double left = limit - Seconds(Clock::now() - began).count();
        if (left <= 0)
            break;
        if (next == requests_.size()) { // still in an open batch, or in its on_done
            changed_.wait_for(guard, std::chrono::milliseconds(1));
            continue;
        }
        guard.unlock();
        bool ended = tutti_wait_for(requests_[next], std::min(left, 0.1)) != TUTTI_IN_PROGRESS;
        next += ended;
        interruption = ended ? nullptr : python::check_signals();
        guard.lock();
    }
    waiters_--;
    reporters_ -= reports;
    bool ended = pending_ == 0;
    std::shared_ptr<Flight> self = ended ? std::move(self_) : nullptr;
    if (ended && !self)
        changed_.wait(guard, [this] { return landed_; });
    guard.unlock();
    if (self)
        land();
    if (interruption)
        std::rethrow_exception(interruption);
    return ended;
}

bool Flight::test()
{
    for (tutti_request_t *request : requests_)
        if (tutti_test(request) == TUTTI_IN_PROGRESS)
            return false;
    return true;
}

void Flight::note_consumer()
{
    std::lock_guard guard(lock_);
    has_consumer_ = true;
}

bool Flight::has_landed()
{
    std::lock_guard guard(lock_);
    return landed_;
}

std::exception_ptr Flight::error()
{
    std::lock_guard guard(lock_);
    if (!failure_.empty())
        watchdog_->note_report();
    // Those on the CPU are in use until all the calls have ended.
    return on_gpu_ && !landed_ ? failure() : error_;
}

c10::intrusive_ptr<c10::ivalue::Future> Flight::future(const Tensors &results)
{
    std::unique_lock guard(lock_);
    if (future_)
        return future_;
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    if (!failure_.empty())
        watchdog_->note_report();
    if (landed_) {
        error_ ? future_->setError(error_) : future_->markCompleted(c10::IValue(results));
        return future_;
    }
    results_ = results;
    arithmetic_ = thread_arithmetic();
    auto future = future_;
    guard.unlock();
    // A future is waited for out of Tutti's sight. So this starts a message's timeout, and stands
    // in for the progress thread if that may have been switched off.
    for (size_t i = 0; !has_collective_ && i < requests_.size(); i++)
        tutti_wait_for(requests_[i], 1e-9);
    if (is_in_environment("TUTTI_PROGRESS"))
        threads::run_soon([self = shared_from_this()] { self->wait(kNoTimeout, true); });
    return future;
}

void wait_for_collectives(const Flights &flights)
{
    for (const auto &known : flights)
        if (std::shared_ptr<Flight> flight = known.lock(); flight && flight->has_host_collective())
            flight->wait(kNoTimeout, false);
}

// ---- Work ----

Work::Work(int rank, c10d::OpType type, uint64_t sequence, std::shared_ptr<Flight> flight,
           Tensors results, const Team &team, std::optional<c10::Stream> stream)
    : c10d::Work(rank, type), sequence_(sequence), flight_(std::move(flight)),
      results_(std::move(results)), team_(team), stream_(stream)
{
    if (stream_)
        end_.emplace(stream_->device_type()).record(*stream_);
}

bool Work::isCompleted()
{
    if (!flight_->has_landed() && is_in_environment("TUTTI_PROGRESS"))
        flight_->test();
    return flight_->has_landed() && (!end_ || end_->query());
}

bool Work::isSuccess() const
{
    return !flight_->error();
}

std::exception_ptr Work::exception() const
{
    return flight_->error();
}

int Work::sourceRank() const
{
    return flight_->source;
}

Tensors Work::result()
{
    return results_;
}

// Once the caller's stream is behind the call, the allocator may hand out its tensors again.
void Work::synchronize()
{
    if (c10d::allow_inflight_collective_as_graph_input())
        c10d::unregister_work(c10::intrusive_ptr<Work>::reclaim_copy(this));
    if (!stream_)
        return;
    flight_->note_consumer();
    end_->block(c10::impl::VirtualGuardImpl(stream_->device_type()).getStream(stream_->device()));
    flight_->release_tensors();
}

void Work::blockCurrentStream()
{
    wait(kNoTimeout);
}

// dist.send and dist.recv come here too, and their caller has no Work to try again with. A receive
// that stayed posted would take the message that is meant for the next.
bool Work::wait_for_flight(std::chrono::milliseconds timeout)
{
    try {
        return flight_->wait(timeout, true);
    } catch (const std::exception &) {
        if (Team team = team_.lock(); team && c10d::isP2POp(opType_))
            team->abort("it was interrupted by a signal");
        throw;
    }
}

bool Work::wait(std::chrono::milliseconds timeout)
{
    synchronize();
    if ((!stream_ || timeout.count() > 0) && !wait_for_flight(timeout))
        raise_error(c10::str("the wait for ", c10d::opTypeToString(opType_), " timed out after ",
                             std::to_string(timeout.count()), " ms; the call goes on"));
    if (std::exception_ptr error = flight_->error())
        std::rethrow_exception(error);
    return true;
}

void Work::abort()
{
    if (Team team = team_.lock(); team && !flight_->has_landed())
        team->abort("Work.abort()");
}

// On a GPU it is complete at once, and makes its consumers' streams wait.
c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture()
{
    if (!stream_)
        return flight_->future(results_);
    c10::StreamGuard guard(*stream_);
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector<c10::Device>{stream_->device()});
    flight_->note_consumer();
    if (std::exception_ptr error = flight_->error())
        future->setError(error);
    else
        future->markCompleted(c10::IValue(results_));
    return future;
}

uint64_t Work::getSequencenumber() const
{
    return sequence_;
}

} // namespace torch_tutti
