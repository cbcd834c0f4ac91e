#include "backend.hpp"

#include <numeric>
#include <random>

#include "allocator.hpp"
#include "rendezvous.hpp"
#include "threads.hpp"
#include "titles.hpp"

namespace torch_tutti
{
namespace
{

// Two ranks may each hold a send that the other will never receive, so shutting down cannot wait
// for good. After this long, a send goes on in the background.
constexpr double FLUSH_SECONDS = 10;

std::string random_handle()
{
    std::random_device source;
    return "tutti:" + std::to_string(source()) + "-" + std::to_string(source()) + "-" +
           std::to_string(source());
}

bool has_receiver(const Team &team, const Flight &flight)
{
    std::vector<int> lost = team->lost_ranks();
    return std::ranges::any_of(flight.receivers,
                               [&](int peer) { return !std::ranges::binary_search(lost, peer); });
}

// It polls, since a wait would fail the team of a receiver that has left.
void deliver(const Team &team, const Flights &flights, std::chrono::duration<double> timeout)
{
    auto began = std::chrono::steady_clock::now();
    for (const auto &known : flights)
        while (std::shared_ptr<Flight> flight = known.lock()) {
            if (flight->test() || !has_receiver(team, *flight) ||
                std::chrono::steady_clock::now() - began > timeout)
                break;
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
        }
}

} // namespace

// ---- A group's life ----

Backend::Backend(Team team, const Settings &options, std::optional<at::Device> device)
    : c10d::Backend(tutti_rank(team->handle), tutti_size(team->handle)), options_(options),
      team_(std::move(team)), device_(device)
{
    pg_uid_ = options_.group_name;
    describe();
}

Backend::Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, const Settings &options,
                 bool connects)
    : c10d::Backend(rank, size), options_(options), store_(std::move(store)),
      handle_(random_handle())
{
    options_.policy(); // a bad one is refused before the others are waited for
    pg_uid_ = options_.group_name;
    if (connects)
        team_ = join_by_store(*store_, rank, size, options_.timeout);
    describe();
}

// A program may keep a call's Work and drop its group. The caller may have the GIL, and cannot
// wait.
Backend::~Backend()
{
    if (Flights flights = pending_flights(); team_ && !flights.empty())
        threads::run_soon([team = team_, flights, timeout = options_.timeout] {
            wait_for_collectives(flights);
            deliver(team, flights, timeout);
        });
}

// The caller holds lock_.
void Backend::describe()
{
    described_ = pg_desc_;
    for (const Team &team : {team_, cuda_team_}) {
        if (!team)
            continue;
        std::vector<int> ranks = team->job_ranks();
        team->watchdog->configure(options_.policy(), title_of(pg_uid_, pg_desc_, ranks));
        auto set = [&](const char *key, const std::string &value) {
            team->check(tutti_team_set(team->handle, key, value.c_str()));
        };
        set("NAME", abridged(pg_uid_));
        set("DESCRIPTION", description_of(pg_desc_, ranks));
        if (options_.own_timeout().count() > 0)
            set("TIMEOUT", setting_of(options_.timeout));
        options_.arithmetic.apply_to(*team);
    }
}

Team Backend::host_team()
{
    std::lock_guard guard(lock_);
    if (!team_)
        raise_error("process group \"" + (pg_desc_ == "undefined" ? pg_uid_ : pg_desc_) +
                    "\" has been destroyed or aborted, or awaits a reconfigure");
    if (described_ != pg_desc_) // PyTorch sets it behind the backend's back
        describe();
    return team_;
}

Team Backend::create_team(const std::vector<int> &ranks, const std::string &label, double timeout,
                          const std::shared_ptr<Watchdog> &shared)
{
    Team parent = host_team();
    tutti_team_t *team = nullptr;
    parent->check(tutti_team_create(parent->handle, ranks.data(), static_cast<int>(ranks.size()),
                                    &team, TUTTI_CALL(.timeout = timeout, .label = label.c_str())));
    return adopt(team, shared);
}

c10::intrusive_ptr<Backend> Backend::new_group(const std::vector<int> &ranks, const Settings &given)
{
    WithContext context(device_);
    Settings options = options_.inherited(given.clone());
    return c10::make_intrusive<Backend>(
        create_team(ranks, options.group_name, seconds_of(options.own_timeout())), options,
        device_);
}

Team Backend::copy_of_team(at::Device device, const std::string &label,
                           const std::shared_ptr<Watchdog> &shared)
{
    WithContext context(device);
    std::vector<int> all(size_);
    std::iota(all.begin(), all.end(), 0);
    return create_team(all, label, 0, shared);
}

// This is how `device_id=` arrives: on all ranks, right after the group has been made without it.
void Backend::eagerConnectSingleDevice(at::Device device)
{
    if (!device.is_cuda() || device_)
        return;
    Team team = team_ ? copy_of_team(device, "bound") : nullptr;
    std::lock_guard guard(lock_);
    device_ = device;
    team_.swap(team);
    describe();
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store> &,
                                                 const std::vector<int> &ranks,
                                                 const c10::intrusive_ptr<Options> &options)
{
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end())
        return nullptr;
    return new_group(ranks, options_.inherited(options));
}

// The caller drops them without the lock, since destroying a team can take a while.
std::array<Team, 2> Backend::take_teams()
{
    std::lock_guard guard(lock_);
    return {std::move(team_), std::move(cuda_team_)};
}

void Backend::abort()
{
    for (const Team &team : take_teams())
        if (team)
            team->abort("its process group was aborted");
}

void Backend::leave()
{
    for (const Team &team : take_teams()) {
        if (team)
            team->watchdog->note_report();
        if (team.use_count() > 1) // another thread is in a call
            team->abort("its process group was replaced");
    }
}

void Backend::shutdown()
{
    waitForPendingWorks();
    flush_sends();
    take_teams();
}

void Backend::flush_sends()
{
    Flights sends = pending_flights();
    std::erase_if(sends, [](const auto &known) {
        std::shared_ptr<Flight> flight = known.lock();
        return !flight || flight->receivers.empty() || flight->test();
    });
    std::unique_lock guard(lock_);
    if (sends.empty() || !team_)
        return;
    auto delivered = threads::detach(
        [team = team_, sends, timeout = options_.timeout] { deliver(team, sends, timeout); });
    flights_.clear();
    guard.unlock();
    // Groups are shut down one after the other, and the time is for all of them.
    static std::atomic<std::chrono::steady_clock::time_point> gave_up_at;
    auto now = std::chrono::steady_clock::now;
    if (now() - gave_up_at.load() < std::chrono::seconds(1) ||
        !threads::await(delivered, FLUSH_SECONDS))
        gave_up_at = now();
}

void Backend::waitForPendingWorks()
{
    wait_for_collectives(pending_flights());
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

// Waits for the streams that have the group's collectives, and for the caller's.
void Backend::drain_streams()
{
    std::vector<c10::Stream> streams;
    std::unique_lock guard(lock_);
    if (last_device_)
        streams.push_back(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(*last_device_));
    for (const auto &[key, own] : streams_)
        if (key.second == 0)
            streams.push_back(own.stream);
    std::optional<StreamMark> last_collective = last_collective_;
    guard.unlock();
    for (const c10::Stream &stream : streams)
        stream.synchronize();
    if (last_collective)
        last_collective->synchronize();
}

// Messages are left out, since a send may be done long before its receive is posted.
bool Backend::flush_cuda_collectives(double seconds)
{
    std::unique_lock guard(lock_);
    Team team = cuda_team_;
    guard.unlock();
    return !team || tutti_team_flush(team->handle, seconds) != TUTTI_IN_PROGRESS;
}

c10d::ErrorType Backend::getError()
{
    std::lock_guard guard(lock_);
    c10d::ErrorType error = c10d::ErrorType::SUCCESS;
    for (const Team &team : {team_, cuda_team_}) {
        tutti_status_t status = team ? tutti_team_status(team->handle) : TUTTI_OK;
        if (status == TUTTI_ERR_TIMEOUT) // the other team has then only been aborted
            return c10d::ErrorType::TIMEOUT;
        if (status != TUTTI_OK)
            error = c10d::ErrorType::COMM_ERROR;
    }
    return error;
}

void Backend::dump(const std::optional<std::string> &path)
{
    check(tutti_dump(host_team()->handle, path ? path->c_str() : nullptr));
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
    describe();
}

void Backend::setGroupUid(const std::string &name)
{
    std::lock_guard guard(lock_);
    options_.group_name = pg_uid_ = name;
    describe();
}

void Backend::stand_in_for(const std::string &name)
{
    options_.asked_for = name;
}

void Backend::set_arithmetic(Arithmetic arithmetic)
{
    std::lock_guard guard(lock_);
    options_.arithmetic = arithmetic.within(options_.arithmetic);
    describe();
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

} // namespace torch_tutti
