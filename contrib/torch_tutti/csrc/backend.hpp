// A process group. backend.cpp creates and destroys it, membership.cpp changes its ranks,
// posting.cpp has what all calls share, and collectives.cpp, messages.cpp and barriers.cpp the
// calls themselves.
#pragma once

#include <map>
#include <set>
#include <thread>

#include "call.hpp"
#include "options.hpp"
#include "streams.hpp"

namespace torch_tutti
{

// What the calls have in common.
struct Operation {
    const char *title;
    c10d::OpType type;
    at::TensorList inputs, results;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
    bool async = true;
    int peer = -1; // of a send or receive
};

class Backend : public c10d::Backend
{
  public:
    using Lists = std::vector<Tensors>;
    using Settings = torch_tutti::Options;

    using Timeout = std::optional<std::chrono::milliseconds>; // without one, the group's

    Backend(Team team, const Settings &options, std::optional<at::Device> device = {});
    // Its ranks meet through the store: at once if it `connects`, and at each `reconfigure`.
    Backend(c10::intrusive_ptr<c10d::Store> store, int rank, int size, const Settings &options,
            bool connects);
    ~Backend() override;

    c10::intrusive_ptr<Backend> new_group(const std::vector<int> &ranks, const Settings &options);
    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> &store,
                                            const std::vector<int> &ranks,
                                            const c10::intrusive_ptr<Options> &options) override;
    void eagerConnectSingleDevice(at::Device device) override;
    void abort() override;
    void shutdown() override;
    // Drops the teams without waiting for calls. The group fails on the other ranks only if calls
    // are in progress.
    void leave();
    // Waits a limited time for the delivery of the sends that nobody has waited for.
    void flush_sends();
    void waitForPendingWorks() override;
    c10d::ErrorType getError() override;
    // A collective can be done on the GPU before the ranks have compared their calls, and so before
    // its failure shows. This waits for the comparison. False if the time runs out.
    bool flush_cuda_collectives(double seconds);
    void dump(const std::optional<std::string> &path);

    bool is_connected();
    std::vector<int> job_ranks();
    std::vector<int> lost_ranks();
    bool agree(bool flag, Timeout timeout);
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int flags,
                                             const c10::intrusive_ptr<Options> &options) override;
    c10::intrusive_ptr<Backend> survivors(const std::vector<int> &excluded, Timeout timeout);
    std::string ticket();
    // Null if too few newcomers came.
    c10::intrusive_ptr<Backend> grow(int least, int most, Timeout timeout);
#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override;
    c10d::ReconfigureHandle get_reconfigure_handle() const override;
    WorkPtr reconfigure(const c10d::ReconfigureOptions &opts) override;
#endif

    const std::string getBackendName() const override; // NOLINT(readability-const-return-type)
    c10::intrusive_ptr<Options> getBackendOptions() override;
    void setTimeout(std::chrono::milliseconds timeout) override;
    void setGroupUid(const std::string &name) override;
    void setSequenceNumberForGroup() override;
    uint64_t getSequenceNumberForGroup() override;
    bool supportsSplitting() const override;
    bool supportsShrinking() const override;
    bool supportsCoalescing() const override;
    bool supportsTensorAlloc(c10::DeviceIndex) override;
    at::Tensor allocateTensor(long size, at::TensorOptions options) override;

    void stand_in_for(const std::string &name);
    // Changes what `arithmetic` does not leave unset.
    void set_arithmetic(Arithmetic arithmetic);

    // A batch belongs to the thread that opens it.
    void startCoalescing() override;
    WorkPtr endCoalescing() override;
    // The same, but on the CPU each call has a Work of its own, as with Gloo.
    void begin_batch(at::Device device);
    std::vector<WorkPtr> end_batch();
    void drop_batch();

    WorkPtr broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts) override;
    WorkPtr allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
    WorkPtr allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts) override;
    WorkPtr allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &opts) override;
    WorkPtr reduce(Tensors &tensors, const c10d::ReduceOptions &opts) override;
    WorkPtr allgather(Lists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts) override;
    WorkPtr allgather_coalesced(Lists &outputs, Tensors &inputs,
                                const c10d::AllgatherOptions &opts) override;
    WorkPtr _allgather_base(at::Tensor &output, at::Tensor &input,
                            const c10d::AllgatherOptions &opts) override;
    WorkPtr allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &opts) override;
    WorkPtr gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &opts) override;
#ifdef C10D_BACKEND_HAS_HOOKS
    WorkPtr gather_into_tensor(at::Tensor &output, at::Tensor &input,
                               const c10d::GatherOptions &opts) override;
#endif
    WorkPtr scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &opts) override;
    WorkPtr reduce_scatter(Tensors &outputs, Lists &inputs,
                           const c10d::ReduceScatterOptions &opts) override;
    WorkPtr _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &opts) override;
    WorkPtr reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &opts) override;
    WorkPtr alltoall_base(at::Tensor &output, at::Tensor &input,
                          std::vector<int64_t> &output_splits, std::vector<int64_t> &input_splits,
                          const c10d::AllToAllOptions &opts) override;
    WorkPtr alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts) override;
    WorkPtr send(Tensors &tensors, int peer, int tag) override;
    WorkPtr recv(Tensors &tensors, int peer, int tag) override;
    WorkPtr recvAnysource(Tensors &tensors, int tag) override;
    WorkPtr barrier(const c10d::BarrierOptions &opts) override;
    void monitoredBarrier(const c10d::BarrierOptions &opts, bool wait_all_ranks) override;

  private:
    using Body = c10::function_ref<void(Call &)>;

    struct Batch {
        bool is_separate = false;
        std::vector<WorkPtr> works;  // if it is
        std::unique_ptr<Call> joint; // if not
    };

    WorkPtr run(const Operation &operation, Body body);
    WorkPtr run_alone(const Operation &operation, Body body, bool async);
    void post(Call &call, const Operation &operation, Body body);
    WorkPtr finish(Call &call, c10d::OpType type);
    Batch *open_batch();
    Batch close_batch();
    Team host_team();
    Team create_team(const std::vector<int> &ranks, const std::string &label, double timeout,
                     const std::shared_ptr<Watchdog> &shared = nullptr);
    Team copy_of_team(at::Device device, const std::string &label,
                      const std::shared_ptr<Watchdog> &shared = nullptr);
    Team team_for(const Operation &operation);
    std::array<Team, 2> take_teams();
    std::optional<c10::Stream> stream_for(const Operation &operation, bool aside);
    std::optional<at::Device> known_device();
    Team shrink_team(const std::vector<int> &excluded, double timeout);
    template <typename Work> auto decide(Work work);
    void describe();
    void drain_streams();
    void prune_flights();
    Flights pending_flights();

    std::recursive_mutex lock_;
    Settings options_;
    // By device and purpose. They outlive the teams, whose end releases all that waits on them.
    std::map<std::pair<c10::DeviceIndex, int>, OwnStream> streams_;
    // Tutti reads which GPU a rank has when a team is made. PyTorch may not know that yet, so
    // collectives on CUDA tensors get a team of their own at first use. Messages cannot wait for
    // all ranks, so they stay on the first team, which is made again if a device is bound.
    Team team_, cuda_team_;
    std::optional<at::Device> device_; // from `device_id=`, of this group or of its parent
    std::optional<at::Device> last_device_;
    // Of the last synchronous CUDA collective. The earlier ones run before it, on any stream.
    std::optional<StreamMark> last_collective_;
    std::string described_;
    // Asynchronous sends, and collectives on the CPU, which may end in any order. Those that no
    // longer exist are dropped whenever the list has doubled.
    Flights flights_;
    size_t flights_after_pruning_ = 0;
    std::atomic<uint64_t> sequence_ = 0;
    std::map<std::thread::id, Batch> batches_;
    std::atomic<size_t> batch_count_ = 0;

    // For `reconfigure`.
    const c10::intrusive_ptr<c10d::Store> store_;
    const std::string handle_;
    std::set<int64_t> used_ids_;
    std::vector<std::string> members_; // their handles
};

} // namespace torch_tutti
