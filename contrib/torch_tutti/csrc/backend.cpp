#include "backend.hpp"

#include <numeric>

#include "allocator.hpp"
#include "python.hpp"
#include "watchdog.hpp"

namespace torch_tutti
{
namespace
{

double seconds_of(std::chrono::milliseconds time)
{
    return time.count() > 0 ? static_cast<double>(time.count()) / 1e3 : 0;
}

// By the rules of ASCII: in a Turkish locale, the lower case of I is not i.
std::string lower_case(std::string text)
{
    for (char &letter : text)
        if (letter >= 'A' && letter <= 'Z')
            letter = static_cast<char>(letter - 'A' + 'a');
    return text;
}

// Cut as Tutti cuts a label, since tutti_team_set refuses a longer text.
std::string abridged(const std::string &text)
{
    const std::string mark = "...";
    if (text.size() <= TUTTI_MAX_LABEL_BYTES)
        return text;
    size_t length = TUTTI_MAX_LABEL_BYTES - mark.size();
    while (length > 0 && (static_cast<unsigned char>(text[length]) & 0xc0) == 0x80)
        length--;
    return text.substr(0, length) + mark;
}

at::Device device_of(const Operation &operation)
{
    return operation.inputs.empty() ? at::kCPU : operation.inputs[0].device();
}

// Tutti learns a rank's GPU from the context of the thread that makes a team. PyTorch's guard alone
// gives a thread no context for device 0, and recording an event does, in a capture too.
class WithContext
{
  public:
    explicit WithContext(std::optional<at::Device> device) : guard_(device)
    {
        if (device)
            c10::Event(device->type())
                .record(c10::impl::VirtualGuardImpl(device->type()).getStream(*device));
    }

  private:
    c10::OptionalDeviceGuard guard_;
};

// The parent's settings hold unless Tutti's own options are given.
Options inherit(const Options &parent, const c10::intrusive_ptr<c10d::Backend::Options> &given)
{
    const auto *own = dynamic_cast<const Options *>(given.get());
    Options options = own ? *own : parent;
    if (given) {
        options.timeout = given->timeout;
        options.group_name = given->group_name;
    }
    return options;
}

} // namespace

Options::Options()
    : c10d::Backend::Options("tutti"),
      record_stacks(c10d::getCvarBool({"TORCH_TUTTI_STACKS"}, false)),
      on_failure(c10d::getCvarString({"TORCH_TUTTI_ON_FAILURE"}, "exit"))
{
}

c10::intrusive_ptr<c10d::Backend::Options> Options::clone() const
{
    return c10::make_intrusive<Options>(*this);
}

// ---- A group's life ----

Backend::Backend(Team team, const Settings &options, std::optional<at::Device> device)
    : c10d::Backend(tutti_rank(team.get()), tutti_size(team.get())), options_(options),
      team_(std::move(team)), device_(device)
{
    if (lower_case(options_.on_failure) == "raise")
        watchdog::set_exits(false);
    else
        TORCH_CHECK_VALUE(lower_case(options_.on_failure) == "exit",
                          "on_failure (TORCH_TUTTI_ON_FAILURE) is \"", options_.on_failure,
                          "\"; expected exit or raise");
    pg_uid_ = options_.group_name;
    describe(team_);
}

void Backend::describe(const Team &team)
{
    if (!team)
        return;
    std::string timeout = setting_of(seconds_of(options_.timeout));
    check(tutti_team_set(team.get(), "NAME", abridged(pg_uid_).c_str()));
    check(tutti_team_set(team.get(), "DESCRIPTION", abridged(pg_desc_).c_str()));
    if (options_.timeout.count() > 0)
        check(tutti_team_set(team.get(), "TIMEOUT", timeout.c_str()));
}

// PyTorch sets the description behind the backend's back.
Team Backend::host_team()
{
    std::lock_guard guard(lock_);
    if (!team_)
        raise_error("process group \"" + pg_uid_ + "\" has been destroyed or aborted");
    if (described_ != pg_desc_) {
        described_ = pg_desc_;
        describe(team_);
        describe(cuda_team_);
    }
    return team_;
}

c10::intrusive_ptr<Backend> Backend::new_group(const std::vector<int> &ranks,
                                               const Settings &options)
{
    WithContext context(device_);
    return c10::make_intrusive<Backend>(
        create_team(host_team(), ranks, options.group_name, seconds_of(options.timeout)), options,
        device_);
}

Team Backend::copy_of_team(at::Device device, const std::string &label)
{
    WithContext context(device);
    std::vector<int> all(size_);
    std::iota(all.begin(), all.end(), 0);
    return create_team(host_team(), all, label, 0);
}

// This is how `device_id=` arrives: on all ranks, right after the group has been made without it.
void Backend::eagerConnectSingleDevice(at::Device device)
{
    if (!device.is_cuda() || device_)
        return;
    Team team = copy_of_team(device, "bound");
    std::lock_guard guard(lock_);
    device_ = device;
    team_.swap(team);
    describe(team_);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store> &,
                                                 const std::vector<int> &ranks,
                                                 const c10::intrusive_ptr<Options> &options)
{
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end())
        return nullptr;
    return new_group(ranks, inherit(options_, options));
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t> &excluded, int,
                                                  const c10::intrusive_ptr<Options> &given)
{
    watchdog::note_report();
    Settings options = inherit(options_, given);
    WithContext context(device_);
    return c10::make_intrusive<Backend>(
        shrink_team(host_team(), {excluded.begin(), excluded.end()}, seconds_of(options.timeout)),
        options, device_);
}

void Backend::abort()
{
    watchdog::note_report();
    Team teams[2];
    std::lock_guard guard(lock_);
    teams[0].swap(team_);
    teams[1].swap(cuda_team_);
    for (const Team &team : teams)
        if (team)
            tutti_team_abort(team.get(), "its process group was aborted");
}

void Backend::shutdown()
{
    waitForPendingWorks();
    watchdog::settle();
    Team teams[2];
    std::lock_guard guard(lock_);
    teams[0].swap(team_);
    teams[1].swap(cuda_team_);
}

void Backend::waitForPendingWorks()
{
    wait_for(pending_flights());
    drain_streams();
}

// The caller holds lock_.
void Backend::prune_flights()
{
    std::erase_if(flights_, [](const auto &known) { return known.expired(); });
    flights_after_pruning_ = flights_.size();
}

Flights Backend::pending_flights()
{
    std::lock_guard guard(lock_);
    prune_flights();
    return flights_;
}

void Backend::drain_streams()
{
    std::unique_lock guard(lock_);
    auto streams = streams_;
    auto device = last_device_;
    guard.unlock();
    if (device)
        c10::impl::VirtualGuardImpl(device->type()).getStream(*device).synchronize();
    for (const auto &[key, stream] : streams)
        if (key.second == 0)
            stream.synchronize();
}

c10d::ErrorType Backend::getError()
{
    std::lock_guard guard(lock_);
    tutti_status_t status = team_ ? tutti_team_status(team_.get()) : TUTTI_OK;
    status = status == TUTTI_OK && cuda_team_ ? tutti_team_status(cuda_team_.get()) : status;
    return status == TUTTI_OK            ? c10d::ErrorType::SUCCESS
           : status == TUTTI_ERR_TIMEOUT ? c10d::ErrorType::TIMEOUT
                                         : c10d::ErrorType::COMM_ERROR;
}

void Backend::dump(const std::optional<std::string> &path)
{
    check(tutti_dump(host_team().get(), path ? path->c_str() : nullptr));
}

// ---- Properties ----

const std::string Backend::getBackendName() const // NOLINT(readability-const-return-type)
{
    return "tutti";
}

// A copy, since PyTorch changes what it gets here when it splits a group.
c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions()
{
    return options_.clone();
}

void Backend::setTimeout(std::chrono::milliseconds timeout)
{
    std::lock_guard guard(lock_);
    options_.timeout = timeout;
    describe(team_);
    describe(cuda_team_);
}

void Backend::setGroupUid(const std::string &name)
{
    std::lock_guard guard(lock_);
    options_.group_name = pg_uid_ = name;
    describe(team_);
    describe(cuda_team_);
}

void Backend::setSequenceNumberForGroup()
{
}

uint64_t Backend::getSequenceNumberForGroup()
{
    return sequence_;
}

bool Backend::supportsSplitting() const
{
    return true;
}

bool Backend::supportsShrinking() const
{
    return true;
}

bool Backend::supportsCoalescing() const
{
    return true;
}

bool Backend::supportsTensorAlloc(c10::DeviceIndex)
{
    return true;
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options)
{
    return shared_empty({size}, options.dtype().toScalarType(), options.device());
}

// ---- The way of every call ----

Team Backend::team_for(const Operation &operation)
{
    Team team = host_team();
    at::Device device = device_of(operation);
    if (device.is_cpu() || operation.peer != -1)
        return team;
    std::unique_lock guard(lock_);
    if (!cuda_team_) {
        guard.unlock();
        team = copy_of_team(device, "cuda");
        guard.lock();
        describe(cuda_team_ = team);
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
    c10::impl::VirtualGuardImpl kind(device.type());
    std::lock_guard guard(lock_);
    last_device_ = device;
    if (!aside)
        return kind.getStream(device);
    bool alone = operation.peer >= 0 && !coalescing_;
    std::pair key(device.index(),
                  alone ? 2 * operation.peer + 1 + (operation.type == c10d::OpType::SEND) : 0);
    if (!streams_.contains(key))
        streams_.emplace(key,
                         kind.getStreamFromGlobalPool(device, options_.is_high_priority_stream));
    return streams_.at(key);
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
    call.use(team_for(operation));
    call.add_span(Span::begin(operation.title, operation.inputs));
    call.add_results(operation.results);
    call.timeout = seconds_of(operation.timeout);
    call.has_collective |= operation.peer == -1;
    call.deferred = coalescing_ && operation.peer != -1;
    if (options_.record_stacks)
        call.stack = python::stack();
    body(call);
    sequence_++;
}

WorkPtr Backend::finish(Call &call, c10d::OpType type)
{
    c10::OptionalStreamGuard on_stream(call.stream);
    WorkPtr work = call.finish(rank_, type, sequence_);
    if (work && !call.stream && call.has_collective) {
        std::lock_guard guard(lock_);
        flights_.push_back(static_cast<Work *>(work.get())->flight());
        if (flights_.size() > 2 * flights_after_pruning_)
            prune_flights();
    }
    return work;
}

WorkPtr Backend::run(const Operation &operation, Body body)
{
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (!coalescing_) {
        Call call(stream_for(operation, operation.async), operation.async);
        post(call, operation, body);
        return finish(call, operation.type);
    }
    try {
        if (!batch_)
            batch_ = std::make_unique<Call>(stream_for(operation, true), true);
        post(*batch_, operation, body);
    } catch (...) { // PyTorch does not close the batch then
        coalescing_ = false;
        batch_.reset();
        throw;
    }
    return nullptr;
}

void Backend::startCoalescing()
{
    batch_.reset();
    coalescing_ = true;
}

WorkPtr Backend::endCoalescing()
{
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    coalescing_ = false;
    std::unique_ptr<Call> batch =
        batch_ ? std::move(batch_) : std::make_unique<Call>(std::nullopt, true);
    return finish(*batch, c10d::OpType::COALESCED);
}

} // namespace torch_tutti
