// A process group. backend.cpp has its life, and collectives.cpp its calls.
#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "call.hpp"

namespace torch_tutti
{

struct Options : c10d::Backend::Options {
    Options();
    // An override from PyTorch 2.14 on.
    c10::intrusive_ptr<c10d::Backend::Options> clone() const; // NOLINT

    bool is_high_priority_stream = false;
    bool record_stacks;
    std::string on_failure;
};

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

    Backend(Team team, const Settings &options, std::optional<at::Device> device = {});

    c10::intrusive_ptr<Backend> new_group(const std::vector<int> &ranks, const Settings &options);
    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> &store,
                                            const std::vector<int> &ranks,
                                            const c10::intrusive_ptr<Options> &options) override;
    c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int flags,
                                             const c10::intrusive_ptr<Options> &options) override;
    void eagerConnectSingleDevice(at::Device device) override;
    void abort() override;
    void shutdown() override;
    void waitForPendingWorks() override;
    c10d::ErrorType getError() override;
    void dump(const std::optional<std::string> &path);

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

    void startCoalescing() override;
    WorkPtr endCoalescing() override;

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
    void monitoredBarrier(const c10d::BarrierOptions &opts, bool) override;

  private:
    using Body = c10::function_ref<void(Call &)>;

    WorkPtr run(const Operation &operation, Body body);
    void post(Call &call, const Operation &operation, Body body);
    WorkPtr finish(Call &call, c10d::OpType type);
    Team host_team();
    Team copy_of_team(at::Device device, const std::string &label);
    Team team_for(const Operation &operation);
    std::optional<c10::Stream> stream_for(const Operation &operation, bool aside);
    void describe(const Team &team);
    void drain_streams();
    void prune_flights();
    Flights pending_flights();

    std::recursive_mutex lock_;
    Settings options_;
    // Tutti reads which GPU a rank has when a team is made. PyTorch may not know that yet, so
    // collectives on CUDA tensors get a team of their own at first use. Messages cannot wait for
    // all ranks, so they stay on the first team, which is made again if a device is bound.
    Team team_, cuda_team_;
    std::optional<at::Device> device_; // from `device_id=`, of this group or of its parent
    std::string described_;
    // Asynchronous collectives on the CPU, which may end in any order. Those that no longer exist
    // are dropped whenever the list has doubled.
    Flights flights_;
    size_t flights_after_pruning_ = 0;
    std::map<std::pair<c10::DeviceIndex, int>, c10::Stream> streams_; // by device and purpose
    std::optional<c10::Device> last_device_;
    std::atomic<uint64_t> sequence_ = 0;
    std::atomic<bool> coalescing_ = false;
    std::unique_ptr<Call> batch_;
};

} // namespace torch_tutti
