// PyTorch's collectives in Tutti's terms.
#include <algorithm>
#include <numeric>

#include "backend.hpp"

namespace torch_tutti
{
namespace
{

using c10d::OpType;
using Counts = std::vector<size_t>;

const Tensors &per_rank(const Tensors &tensors, int size)
{
    TORCH_CHECK_VALUE(std::ssize(tensors) == size, "expected a tensor for each of the ", size,
                      " ranks, and got ", tensors.size());
    return tensors;
}

const Tensors &per_rank(const Backend::Lists &lists, int size)
{
    TORCH_CHECK_VALUE(lists.size() == 1, "expected one list of tensors, and got ", lists.size());
    return per_rank(lists[0], size);
}

// `whole` must hold `part` that many times.
void check_fit(const at::Tensor &whole, const at::Tensor &part, int64_t times)
{
    TORCH_CHECK_VALUE(whole.dtype() == part.dtype(), "the tensors must have one dtype, not ",
                      whole.dtype(), " and ", part.dtype());
    TORCH_CHECK_VALUE(whole.numel() == part.numel() * times, "expected a tensor of ",
                      part.numel() * times, " elements, and got one of ", whole.numel());
}

// In the unit of `data`, which holds them all.
Counts counts_of(const Tensors &tensors, const Data &data)
{
    Counts counts;
    for (const at::Tensor &tensor : tensors)
        counts.push_back(data.type == TUTTI_UINT8 ? tensor.nbytes() : tensor.numel());
    return counts;
}

Counts counts_of(const at::Tensor &tensor, const std::vector<int64_t> &splits, const Data &data,
                 int size)
{
    TORCH_CHECK_VALUE(tensor.dim() > 0,
                      "all_to_all_single needs tensors with a dimension to split");
    c10d::checkSplitSizes(splits, tensor, size);
    size_t rows = tensor.size(0);
    Counts counts(size, data.count / size);
    for (size_t rank = 0; rank < splits.size(); rank++) {
        TORCH_CHECK_VALUE(splits[rank] >= 0, "a split size is negative");
        counts[rank] = rows ? data.count / rows * splits[rank] : 0;
    }
    return counts;
}

bool all_equal(const Counts &counts)
{
    return std::equal(counts.begin() + 1, counts.end(), counts.begin());
}

int root_of(int64_t root)
{
    return static_cast<int>(std::clamp<int64_t>(root, -1, INT_MAX));
}

struct Reduction {
    tutti_op_t op;
    at::Tensor factor; // on a GPU, where reading it would stall the host

    Reduction(Call &call, const c10d::ReduceOp &given, const at::Tensor &like)
    {
        static constexpr tutti_op_t ops[] = {TUTTI_SUM, TUTTI_AVG,  TUTTI_PROD,
                                             TUTTI_MIN, TUTTI_MAX,  TUTTI_BAND,
                                             TUTTI_BOR, TUTTI_BXOR, TUTTI_SCALED_SUM};
        TORCH_CHECK_VALUE(given.op_ < std::size(ops), "this is not a reduction that Tutti knows");
        if (!type_of(like.scalar_type()))
            raise_error(c10::str("Tutti cannot reduce tensors of ", like.dtype()));
        op = ops[given.op_];
        call.arithmetic = thread_arithmetic();
        if (op != TUTTI_SCALED_SUM)
            return;
        const auto *premul = dynamic_cast<c10d::NCCLPreMulSumSupplement *>(given.supplement_.get());
        TORCH_CHECK_VALUE(premul, "PREMUL_SUM has no factor");
        factor = premul->tensor_factor;
        if (factor.defined() && factor.is_cuda() && factor.options().type_equal(like.options()) &&
            like.is_floating_point() && factor.numel() == 1) {
            // The products then stay in float32 until they are summed, as on the CPU.
            call.device_scale = call.in(factor.to(like.device()).clone()).base;
            factor.reset();
        } else if (factor.defined() && (factor.is_cuda() || like.is_complex())) {
            op = TUTTI_SUM;
        } else if (like.is_complex()) {
            factor = at::scalar_tensor(premul->double_factor, at::kDouble);
            op = TUTTI_SUM;
        } else {
            call.scale = factor.defined() ? factor.item<double>() : premul->double_factor;
            factor.reset();
        }
    }

    at::Tensor operator()(const at::Tensor &input) const
    {
        return factor.defined() ? input * factor.to(input.device()).squeeze() : input;
    }
};

void post_allreduce(Call &call, const at::Tensor &tensor, const c10d::ReduceOp &op)
{
    Reduction reduction(call, op, tensor);
    Data dst = call.in_out(tensor);
    Data src = reduction.factor.defined() ? call.in(reduction(tensor)) : dst;
    call.post([&](tutti_team_t *team, How how) {
        return tutti_allreduce(team, src.base, dst.base, dst.count, dst.type, reduction.op, how);
    });
}

void post_allgather(Call &call, const Data &dst, const Data &src)
{
    call.post([&](tutti_team_t *team, How how) {
        return tutti_allgather(team, src.base, dst.base, src.count, src.type, how);
    });
}

void post_gather(Call &call, const Data &dst, const Data &src, int64_t root)
{
    call.post([&](tutti_team_t *team, How how) {
        return tutti_gather(team, src.base, dst.base, src.count, src.type, root_of(root), how);
    });
}

void post_alltoallv(Call &call, const Data &dst, const Counts &dst_counts, const Data &src,
                    const Counts &src_counts)
{
    call.post([&](tutti_team_t *team, How how) {
        return tutti_alltoallv(team, src.base, src_counts.data(), nullptr, dst.base,
                               dst_counts.data(), nullptr, src.type, how);
    });
}

void post_allgather_base(Call &call, const at::Tensor &output, const at::Tensor &input, int size)
{
    check_fit(output, input, size);
    Data src = call.in(input);
    post_allgather(call, call.out(output), src);
}

void post_reduce_scatter_base(Call &call, const at::Tensor &output, const at::Tensor &input,
                              const c10d::ReduceOp &op, int size)
{
    check_fit(input, output, size);
    Reduction reduction(call, op, input);
    Data src = call.in(reduction(input));
    Data dst = call.out(output);
    call.post([&](tutti_team_t *team, How how) {
        return tutti_reduce_scatter(team, src.base, dst.base, dst.count, dst.type, reduction.op,
                                    how);
    });
}

} // namespace

// ---- Reductions ----

WorkPtr Backend::allreduce(Tensors &tensors, const c10d::AllreduceOptions &opts)
{
    if (only(tensors).is_sparse())
        return allreduce_sparse(tensors, opts);
    return run({"all_reduce", OpType::ALLREDUCE, tensors, tensors, opts.timeout, opts.asyncOp},
               [&](Call &call) { post_allreduce(call, tensors[0], opts.reduceOp); });
}

// All ranks get all entries. They must first learn how many, so posting waits for the peers.
WorkPtr Backend::allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &opts)
{
    const at::Tensor &tensor = only(tensors);
    TORCH_CHECK_VALUE(tensor.is_sparse() && (opts.reduceOp.op_ == c10d::ReduceOp::SUM ||
                                             opts.reduceOp.op_ == c10d::ReduceOp::AVG),
                      "a sparse all_reduce takes a COO tensor, and SUM or AVG");
    at::NoGradGuard no_grad;
    at::Tensor own = tensor.coalesce();
    at::Tensor counts = at::empty({size_, 2}, at::kLong);
    int64_t shape = static_cast<int64_t>(c10::get_hash(own.sizes().vec(), own.sparse_dim()));
    at::Tensor mine = at::tensor({own._nnz(), shape}, at::kLong);
    Call meeting(std::nullopt, false);
    meeting.use(host_team());
    post_allgather_base(meeting, counts, mine, size_);
    if (!counts.select(1, 1).eq(shape).all().item<bool>())
        raise_error("the ranks' sparse tensors differ in shape");
    auto body = [&](Call &call) {
        auto collect = [&](const at::Tensor &rows) {
            std::vector<int64_t> sizes = rows.sizes().vec();
            sizes[0] = counts.select(1, 0).sum().item<int64_t>();
            at::Tensor all = at::empty(sizes, rows.options());
            Data src = call.in(rows);
            Data dst = call.out(all);
            Counts each;
            for (int rank = 0; rank < size_; rank++)
                each.push_back(sizes[0] ? dst.count / sizes[0] * counts[rank][0].item<int64_t>()
                                        : 0);
            call.post([&](tutti_team_t *team, How how) {
                return tutti_allgatherv(team, src.base, dst.base, each.data(), nullptr, src.type,
                                        how);
            });
            return all;
        };
        at::Tensor indices = collect(own._indices().t());
        at::Tensor values = collect(own._values());
        int64_t divisor = opts.reduceOp.op_ == c10d::ReduceOp::AVG ? size_ : 1;
        call.after([tensor, indices, values, divisor] {
            at::Tensor sum =
                at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), tensor.options())
                    .coalesce();
            tensor.copy_(divisor > 1 ? sum / divisor : sum);
        });
    };
    return run(
        {"all_reduce", OpType::_ALLREDUCE_SPARSE, tensors, tensors, opts.timeout, opts.asyncOp},
        body);
}

WorkPtr Backend::allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &opts)
{
    auto body = [&](Call &call) {
        bool alike = std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor &tensor) {
            return tensor.dtype() == tensors[0].dtype();
        });
        if (!alike || tensors.size() < 2 || opts.reduceOp.op_ == c10d::ReduceOp::PREMUL_SUM) {
            for (const at::Tensor &tensor : tensors)
                post_allreduce(call, tensor, opts.reduceOp);
            return;
        }
        tutti_op_t op = Reduction(call, opts.reduceOp, tensors[0]).op;
        Data src = call.in(tensors);
        Data dst = call.out(tensors);
        call.post([&](tutti_team_t *team, How how) {
            return tutti_allreduce(team, src.base, dst.base, dst.count, dst.type, op, how);
        });
    };
    return run(
        {"all_reduce", OpType::ALLREDUCE_COALESCED, tensors, tensors, opts.timeout, opts.asyncOp},
        body);
}

WorkPtr Backend::reduce(Tensors &tensors, const c10d::ReduceOptions &opts)
{
    auto body = [&](Call &call) {
        Reduction reduction(call, opts.reduceOp, only(tensors));
        Data dst = rank_ == opts.rootRank ? call.in_out(tensors[0]) : Data{};
        Data src = rank_ == opts.rootRank && !reduction.factor.defined()
                       ? dst
                       : call.in(reduction(tensors[0]));
        call.post([&](tutti_team_t *team, How how) {
            return tutti_reduce(team, src.base, dst.base, src.count, src.type, reduction.op,
                                root_of(opts.rootRank), how);
        });
    };
    return run({"reduce", OpType::REDUCE, tensors, tensors, opts.timeout, opts.asyncOp}, body);
}

WorkPtr Backend::reduce_scatter(Tensors &outputs, Lists &inputs,
                                const c10d::ReduceScatterOptions &opts)
{
    const Tensors &parts = per_rank(inputs, size_);
    check_fit(only(outputs), parts[rank_], 1);
    auto body = [&](Call &call) {
        Reduction reduction(call, opts.reduceOp, outputs[0]);
        Tensors scaled;
        std::transform(parts.begin(), parts.end(), std::back_inserter(scaled), reduction);
        Data src = call.in(scaled);
        Data dst = call.out(outputs[0]);
        Counts counts = counts_of(parts, src);
        call.post([&](tutti_team_t *team, How how) {
            return all_equal(counts)
                       ? tutti_reduce_scatter(team, src.base, dst.base, dst.count, dst.type,
                                              reduction.op, how)
                       : tutti_reduce_scatterv(team, src.base, dst.base, counts.data(), dst.type,
                                               reduction.op, how);
        });
    };
    return run(
        {"reduce_scatter", OpType::REDUCE_SCATTER, parts, outputs, opts.timeout, opts.asyncOp},
        body);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                      const c10d::ReduceScatterOptions &opts)
{
    return run(
        {"reduce_scatter", OpType::_REDUCE_SCATTER_BASE, input, output, opts.timeout, opts.asyncOp},
        [&](Call &call) { post_reduce_scatter_base(call, output, input, opts.reduceOp, size_); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                 const c10d::ReduceScatterOptions &opts)
{
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "expected an output for each input");
    return run({"reduce_scatter", OpType::COALESCED, inputs, outputs, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   for (size_t i = 0; i < inputs.size(); i++)
                       post_reduce_scatter_base(call, outputs[i], inputs[i], opts.reduceOp, size_);
               });
}

// ---- Calls that only move data ----

WorkPtr Backend::broadcast(Tensors &tensors, const c10d::BroadcastOptions &opts)
{
    auto body = [&](Call &call) {
        Data data = rank_ == opts.rootRank ? call.in(only(tensors)) : call.out(only(tensors));
        call.post([&](tutti_team_t *team, How how) {
            return tutti_broadcast(team, data.base, data.count, data.type, root_of(opts.rootRank),
                                   how);
        });
    };
    return run({"broadcast", OpType::BROADCAST, tensors, tensors, opts.timeout, opts.asyncOp},
               body);
}

WorkPtr Backend::allgather(Lists &outputs, Tensors &inputs, const c10d::AllgatherOptions &opts)
{
    const Tensors &parts = per_rank(outputs, size_);
    check_fit(parts[rank_], only(inputs), 1);
    auto body = [&](Call &call) {
        Data src = call.in(inputs[0]);
        Data dst = call.out(parts);
        Counts counts = counts_of(parts, dst);
        if (all_equal(counts))
            return post_allgather(call, dst, src);
        call.post([&](tutti_team_t *team, How how) {
            return tutti_allgatherv(team, src.base, dst.base, counts.data(), nullptr, src.type,
                                    how);
        });
    };
    return run({"all_gather", OpType::ALLGATHER, inputs, parts, opts.timeout, opts.asyncOp}, body);
}

WorkPtr Backend::allgather_coalesced(Lists &outputs, Tensors &inputs,
                                     const c10d::AllgatherOptions &opts)
{
    TORCH_CHECK_VALUE(std::ssize(outputs) == size_ && !inputs.empty(),
                      "expected inputs, and a list of outputs for each rank");
    Tensors all;
    for (const Tensors &list : outputs) {
        TORCH_CHECK_VALUE(list.size() == inputs.size(), "expected an output for each input");
        for (size_t i = 0; i < list.size(); i++)
            check_fit(all.emplace_back(list[i]), inputs[i], 1);
    }
    return run({"all_gather", OpType::ALLGATHER_COALESCED, inputs, all, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   Data src = call.in(inputs);
                   post_allgather(call, call.out(all), src);
               });
}

WorkPtr Backend::_allgather_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::AllgatherOptions &opts)
{
    return run({"all_gather", OpType::_ALLGATHER_BASE, input, output, opts.timeout, opts.asyncOp},
               [&](Call &call) { post_allgather_base(call, output, input, size_); });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                                 const c10d::AllgatherOptions &opts)
{
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "expected an output for each input");
    return run({"all_gather", OpType::COALESCED, inputs, outputs, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   for (size_t i = 0; i < inputs.size(); i++)
                       post_allgather_base(call, outputs[i], inputs[i], size_);
               });
}

WorkPtr Backend::gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &opts)
{
    Tensors parts = rank_ == opts.rootRank ? per_rank(outputs, size_) : Tensors();
    for (const at::Tensor &part : parts)
        check_fit(part, only(inputs), 1);
    return run({"gather", OpType::GATHER, inputs, parts, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   Data src = call.in(only(inputs));
                   post_gather(call, parts.empty() ? Data{} : call.out(parts), src, opts.rootRank);
               });
}

#ifdef C10D_BACKEND_HAS_HOOKS
WorkPtr Backend::gather_into_tensor(at::Tensor &output, at::Tensor &input,
                                    const c10d::GatherOptions &opts)
{
    if (rank_ == opts.rootRank)
        check_fit(output, input, size_);
    return run({"gather", OpType::GATHER, input, output, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   Data src = call.in(input);
                   post_gather(call, rank_ == opts.rootRank ? call.out(output) : Data{}, src,
                               opts.rootRank);
               });
}
#endif

WorkPtr Backend::scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &opts)
{
    Tensors parts = rank_ == opts.rootRank ? per_rank(inputs, size_) : Tensors();
    for (const at::Tensor &part : parts)
        check_fit(part, only(outputs), 1);
    auto body = [&](Call &call) {
        Data src = parts.empty() ? Data{} : call.in(parts);
        Data dst = call.out(only(outputs));
        call.post([&](tutti_team_t *team, How how) {
            return tutti_scatter(team, src.base, dst.base, dst.count, dst.type,
                                 root_of(opts.rootRank), how);
        });
    };
    return run({"scatter", OpType::SCATTER, outputs, outputs, opts.timeout, opts.asyncOp}, body);
}

WorkPtr Backend::alltoall_base(at::Tensor &output, at::Tensor &input,
                               std::vector<int64_t> &output_splits,
                               std::vector<int64_t> &input_splits,
                               const c10d::AllToAllOptions &opts)
{
    TORCH_CHECK_VALUE(output.dtype() == input.dtype(),
                      "the input and the output must have one dtype");
    auto body = [&](Call &call) {
        Data src = call.in(input);
        Data dst = call.out(output);
        Counts src_counts = counts_of(input, input_splits, src, size_);
        Counts dst_counts = counts_of(output, output_splits, dst, size_);
        if (output_splits.empty() && input_splits.empty())
            check_fit(output, input, 1);
        // Even without splits, since another rank may have given some.
        post_alltoallv(call, dst, dst_counts, src, src_counts);
    };
    return run({"all_to_all", OpType::ALLTOALL_BASE, input, output, opts.timeout, opts.asyncOp},
               body);
}

WorkPtr Backend::alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &opts)
{
    TORCH_CHECK_VALUE(per_rank(outputs, size_)[0].dtype() == per_rank(inputs, size_)[0].dtype(),
                      "the inputs and the outputs must have one dtype");
    return run({"all_to_all", OpType::ALLTOALL, inputs, outputs, opts.timeout, opts.asyncOp},
               [&](Call &call) {
                   Data src = call.in(inputs);
                   Data dst = call.out(outputs);
                   post_alltoallv(call, dst, counts_of(outputs, dst), src, counts_of(inputs, src));
               });
}

} // namespace torch_tutti
