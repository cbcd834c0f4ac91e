// What all calls share: choosing the team and the stream, and joining an open batch.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.hpp"
#include "python.hpp"

namespace torch_tutti
{
namespace
{

at::Device device_of(const Operation &operation)
{
    return operation.inputs.empty() ? at::kCPU : operation.inputs[0].device();
}

} // namespace

Team Backend::team_for(const Operation &operation)
{
    Team team = host_team();
    at::Device device = device_of(operation);
    if (device.is_cpu() || operation.peer != -1)
        return team;
    std::unique_lock guard(lock_);
    if (!cuda_team_) {
        guard.unlock();
        team = copy_of_team(device, "cuda", team->watchdog);
        guard.lock();
        cuda_team_ = team;
        describe();
    }
    return cuda_team_;
}

// Collectives share one stream. Each peer has one for sends and one for receives.
std::optional<c10::Stream> Backend::stream_for(const Operation &operation, bool aside)
{
    at::Device device = device_of(operation);
    if (device.is_cpu())
        return std::nullopt;
    TORCH_CHECK_VALUE(device.is_cuda(), "Tutti takes CPU and CUDA tensors, not those on ", device);
    std::lock_guard guard(lock_);
    last_device_ = device;
    if (!aside)
        return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
    bool alone = operation.peer >= 0 && !open_batch();
    std::pair key(device.index(),
                  alone ? 2 * operation.peer + 1 + (operation.type == c10d::OpType::SEND) : 0);
    return streams_.try_emplace(key, device, options_.is_high_priority_stream).first->second.stream;
}

void Backend::post(Call &call, const Operation &operation, Body body)
{
    c10::OptionalStreamGuard on_stream;
    if (call.stream) {
        c10::Stream current = c10::impl::VirtualGuardImpl(call.stream->device_type())
                                  .getStream(call.stream->device());
        if (current != *call.stream) {
            c10::Event ready(current.device_type());
            ready.record(current);
            ready.block(*call.stream);
        }
        on_stream.reset_stream(*call.stream);
    }
    Team team = team_for(operation);
    team->watchdog->spread_failure();
    call.is_captured = call.stream && is_capturing(*call.stream);
    if (call.is_captured)
        team->watch_replays();
    call.use(std::move(team));
    call.add_span(Span::begin(options_.asked_for, operation.title, operation.inputs));
    call.add_results(operation.results);
    call.timeout = seconds_of(operation.timeout);
    call.is_message = operation.peer != -1;
    call.deferred = call.is_message && call.stream && open_batch();
    // Until the body turns out to be a reduction.
    call.arithmetic = {};
    call.device_scale = nullptr;
    call.label = python::label();
    if (options_.record_stacks)
        call.stack = python::stack();
    body(call);
    sequence_++;
}

WorkPtr Backend::finish(Call &call, c10d::OpType type)
{
    c10::OptionalStreamGuard on_stream(call.stream);
    WorkPtr work = call.finish(rank_, type, sequence_);
    if (!work)
        return work;
    const std::shared_ptr<Flight> &flight = static_cast<Work *>(work.get())->flight();
    if (flight->has_host_collective() || !flight->receivers.empty()) {
        std::lock_guard guard(lock_);
        flights_.push_back(flight);
        if (flights_.size() > 2 * flights_after_pruning_)
            prune_flights();
    }
    return work;
}

WorkPtr Backend::run_alone(const Operation &operation, Body body, bool async)
{
    Call call(stream_for(operation, operation.async), async);
    post(call, operation, body);
    if (call.stream && !operation.async && !call.is_captured) {
        StreamMark mark(*call.stream);
        std::lock_guard guard(lock_);
        last_collective_ = std::move(mark);
    }
    return finish(call, operation.type);
}

WorkPtr Backend::run(const Operation &operation, Body body)
{
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    Batch *batch = open_batch();
    // PyTorch then files each call's Work, even a null one, until that is waited for.
    bool is_registered = c10d::allow_inflight_collective_as_graph_input();
    if (!batch)
        return run_alone(operation, body, operation.async || is_registered);
    try {
        if (batch->is_separate)
            return batch->works.emplace_back(run_alone(operation, body, true));
        if (!batch->joint)
            batch->joint = std::make_unique<Call>(stream_for(operation, true), true);
        post(*batch->joint, operation, body);
        return nullptr;
    } catch (...) { // PyTorch does not close the batch then
        drop_batch();
        throw;
    }
}

// ---- Batches ----

Backend::Batch *Backend::open_batch()
{
    if (batch_count_ == 0)
        return nullptr;
    std::lock_guard guard(lock_);
    auto found = batches_.find(std::this_thread::get_id());
    return found == batches_.end() ? nullptr : &found->second;
}

Backend::Batch Backend::close_batch()
{
    std::lock_guard guard(lock_);
    auto node = batches_.extract(std::this_thread::get_id());
    batch_count_ = batches_.size();
    return node ? std::move(node.mapped()) : Batch{};
}

void Backend::begin_batch(at::Device device)
{
    drop_batch();
    std::lock_guard guard(lock_);
    batches_[std::this_thread::get_id()].is_separate = device.is_cpu();
    batch_count_ = batches_.size();
}

std::vector<WorkPtr> Backend::end_batch()
{
    const Batch *batch = open_batch();
    if (batch && batch->is_separate)
        return close_batch().works;
    return {endCoalescing()};
}

void Backend::drop_batch()
{
    close_batch();
}

// PyTorch takes a single Work here, on any device.
void Backend::startCoalescing()
{
    begin_batch(at::kCUDA);
}

WorkPtr Backend::endCoalescing()
{
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    std::unique_ptr<Call> call = close_batch().joint;
    if (!call)
        call = std::make_unique<Call>(std::nullopt, true);
    return finish(*call, c10d::OpType::COALESCED);
}

} // namespace torch_tutti
