// The plain barrier, and the one that says who did not come.
#include <cmath>

#include "backend.hpp"

namespace torch_tutti
{
namespace
{

// Every tag is the user's, so this is one that no program would pick.
constexpr int ROLL_CALL_TAG = 0x7e5a1c03;

// Once the team has failed. `roll_call` has rank 0's receives from ranks 1, 2 and so on.
std::vector<int> absent_ranks(const std::vector<WorkPtr> &roll_call)
{
    std::vector<int> ranks;
    for (int rank = 1; const WorkPtr &work : roll_call) {
        try {
            work->wait();
        } catch (const c10::DistBackendError &) {
            ranks.push_back(rank);
        }
        rank++;
    }
    return ranks;
}

// In Gloo's words, which programs look for.
std::string blame(std::vector<int> absent, bool names_all, std::chrono::milliseconds timeout)
{
    if (!names_all)
        absent.resize(1);
    std::string text = names_all ? "Ranks " : "Rank ";
    for (int rank : absent)
        text += (rank == absent[0] ? "" : ", ") + std::to_string(rank);
    return text + " failed to pass monitoredBarrier" +
           (timeout.count() > 0 ? " in " + std::to_string(timeout.count()) + " ms" : "");
}

} // namespace

// As with NCCL, ranks that have passed it know that all have finished their earlier CUDA
// collectives, and with success: a rank on which one has failed aborts the barrier's team.
// As with Gloo, this rank's earlier collectives on the CPU have their results in place. Tutti's
// barrier ends after them, but some have yet to copy theirs to the caller's tensors.
WorkPtr Backend::barrier(const c10d::BarrierOptions &opts)
{
    drain_streams();
    flush_cuda_collectives(INFINITY);
    auto body = [&](Call &call) {
        if (Flights earlier = pending_flights(); !earlier.empty())
            call.after([earlier = std::move(earlier)] { wait_for_collectives(earlier); });
        call.post(tutti_barrier);
    };
    return run({"barrier", c10d::OpType::BARRIER, {}, {}, opts.timeout, opts.asyncOp}, body);
}

// Each rank reports to rank 0 before it enters a barrier, so that rank 0 can tell who never did.
void Backend::monitoredBarrier(const c10d::BarrierOptions &opts, bool wait_all_ranks)
{
    std::string self = "Rank " + std::to_string(rank_);
    if (opts.timeout.count() == 0 && size_ > 1 && rank_ == 0)
        raise_error(self + " timed out in monitoredBarrier after 0 ms");
    c10d::BarrierOptions blocking = opts;
    blocking.asyncOp = false;
    // Gloo counts the time from when rank 0 comes, and programs written for it may keep rank 0
    // busy.
    if (options_.asked_for == "gloo" && rank_ > 0 && opts.timeout < options_.timeout)
        blocking.timeout = c10d::kUnsetTimeout;
    Tensors nothing{at::empty({0}, at::kByte)};
    std::vector<WorkPtr> roll_call;
    if (rank_ > 0)
        roll_call.push_back(send(nothing, 0, ROLL_CALL_TAG));
    for (int rank = 1; rank_ == 0 && rank < size_; rank++)
        roll_call.push_back(recv(nothing, rank, ROLL_CALL_TAG));
    try {
        if (WorkPtr work = barrier(blocking))
            work->wait();
    } catch (const c10::DistBackendError &error) {
        if (rank_ > 0)
            raise_error(self +
                        " successfully reached monitoredBarrier, but received errors while " +
                        "waiting for send/recv from rank 0. " + error.msg());
        std::vector<int> absent = lost_ranks();
        if (absent.empty() && getError() != c10d::ErrorType::SUCCESS)
            absent = absent_ranks(roll_call);
        if (absent.empty())
            throw;
        raise_error(blame(absent, wait_all_ranks, opts.timeout) + ". " + error.msg());
    }
    for (const WorkPtr &work : roll_call)
        work->wait();
}

} // namespace torch_tutti
