// A group that loses ranks and takes in new ones.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend.hpp"
#include "rendezvous.hpp"
#include "threads.hpp"

namespace torch_tutti
{
namespace
{

// To Tutti a timeout of 0 means the team's, so no time at all becomes the least that PyTorch has.
double call_timeout(Backend::Timeout timeout)
{
    TORCH_CHECK_VALUE(!timeout || timeout->count() >= 0, "the timeout is negative");
    return timeout ? seconds_of(std::max(*timeout, std::chrono::milliseconds(1))) : 0;
}

} // namespace

// After Ctrl-C the call goes on unseen. A second one would pair up with the others' next.
template <typename Work> auto Backend::decide(Work work)
{
    auto result = threads::detach(std::move(work));
    try {
        threads::await(result, INFINITY);
    } catch (const std::exception &) {
        abort();
        throw;
    }
    return result.get();
}

std::optional<at::Device> Backend::known_device()
{
    std::lock_guard guard(lock_);
    return device_ ? device_ : last_device_;
}

bool Backend::is_connected()
{
    std::lock_guard guard(lock_);
    return team_ != nullptr;
}

std::vector<int> Backend::job_ranks()
{
    return host_team()->job_ranks();
}

std::vector<int> Backend::lost_ranks()
{
    return host_team()->lost_ranks();
}

// A call on a stream fails after it has returned, so its rank's vote has to wait for it.
bool Backend::agree(bool flag, Timeout timeout)
{
    Team team = host_team();
    double seconds = call_timeout(timeout);
    if (flag && known_device()) {
        drain_streams();
        flag = flush_cuda_collectives(timeout ? seconds : INFINITY) &&
               getError() == c10d::ErrorType::SUCCESS;
    }
    return decide([team, flag, seconds] {
        int vote = flag;
        team->check(tutti_team_agree(team->handle, &vote, TUTTI_CALL(.timeout = seconds)));
        return vote != 0;
    });
}

Team Backend::shrink_team(const std::vector<int> &excluded, double timeout)
{
    Team old = host_team();
    if (tutti_team_status(old->handle) != TUTTI_OK)
        old->watchdog->note_report();
    return decide([old, excluded, timeout, device = known_device()] {
        WithContext context(device);
        tutti_team_t *team = nullptr;
        old->check(tutti_team_shrink(old->handle, excluded.data(),
                                     static_cast<int>(excluded.size()), &team,
                                     TUTTI_CALL(.timeout = timeout)));
        return adopt(team);
    });
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t> &excluded, int,
                                                  const c10::intrusive_ptr<Options> &given)
{
    Settings options = options_.inherited(given);
    return c10::make_intrusive<Backend>(
        shrink_team({excluded.begin(), excluded.end()}, seconds_of(options.own_timeout())), options,
        device_);
}

c10::intrusive_ptr<Backend> Backend::survivors(const std::vector<int> &excluded, Timeout timeout)
{
    return c10::make_intrusive<Backend>(shrink_team(excluded, call_timeout(timeout)), options_,
                                        device_);
}

std::string Backend::ticket()
{
    Team team = host_team();
    tutti_ticket_t ticket;
    team->check(tutti_ticket_create(team->handle, &ticket));
    return ticket.text;
}

c10::intrusive_ptr<Backend> Backend::grow(int least, int most, Timeout timeout)
{
    Team grown =
        decide([=, old = host_team(), seconds = call_timeout(timeout), device = known_device()] {
            WithContext context(device);
            tutti_team_t *team = nullptr;
            old->check(
                tutti_team_grow(old->handle, least, most, &team, TUTTI_CALL(.timeout = seconds)));
            return team ? adopt(team) : nullptr;
        });
    return grown ? c10::make_intrusive<Backend>(grown, options_, device_) : nullptr;
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

bool Backend::supportsReconfigure() const
{
    return store_.defined();
}

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const
{
    TORCH_CHECK(store_, "only a group that has met through a store can be reconfigured");
    return handle_;
}

// The handles may come from any groups that share the store, so the members start a new job.
WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions &opts)
{
    auto handles = std::visit(
        [](const auto &given) { return std::vector<std::string>(given.begin(), given.end()); },
        opts.handles);
    std::set<std::string> distinct(handles.begin(), handles.end());
    TORCH_CHECK(distinct.size() == handles.size(), "reconfigure: a handle is listed twice");
    TORCH_CHECK(distinct.contains(get_reconfigure_handle()),
                "reconfigure: this rank's own handle is not among the handles");
    TORCH_CHECK(used_ids_.insert(opts.uuid).second, "reconfigure: the uuid ",
                std::to_string(opts.uuid), " was already used");
    if (std::holds_alternative<std::unordered_set<std::string>>(opts.handles))
        handles.assign(distinct.begin(), distinct.end());
    int rank = static_cast<int>(std::ranges::find(handles, handle_) - handles.begin());
    int size = static_cast<int>(handles.size());
    bool keeps_ranks = members_.empty() ? rank == rank_ && size == size_ : handles == members_;

    leave(); // which frees a peer that still waits for this rank in the old group
    c10d::PrefixStore store("reconfigure/" + std::to_string(opts.uuid), store_);
    WithContext context(known_device());
    Team team = join_by_store(store, rank, size, opts.timeout.value_or(options_.timeout));
    {
        std::lock_guard guard(lock_);
        rank_ = rank;
        size_ = size;
        sequence_ = 0;
        members_ = handles;
        team_ = std::move(team);
        describe();
    }
    if (!keeps_ranks)
        python::note_renumbered(handle_, opts.uuid);
    Call done(std::nullopt, true);
    return finish(done, c10d::OpType::UNKNOWN);
}

#endif

} // namespace torch_tutti
