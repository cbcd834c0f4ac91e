"""Every call of torch.distributed, against what one process computes."""

import functools
import itertools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_tutti
from jobs import job, needs_gpu, on_both, same
from torch.distributed import ReduceOp

pytestmark = pytest.mark.filterwarnings("ignore")


def values(rank, shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    whole = torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=generator)
    if dtype.is_complex:
        whole = whole + 1j * whole.flip(0)
    return whole.to(dtype).to(device)


def strided(tensor):
    """The same values, with a gap after each that holds 7."""
    wide = torch.full((*tensor.shape, 2), 7, dtype=tensor.dtype, device=tensor.device)
    return wide[..., 0].copy_(tensor)


def ways():
    """Each makes a call, and gives its tensors a layout."""
    for async_op, layout in itertools.product((False, True), (torch.clone, strided)):

        def call(function, *arguments, async_op=async_op, **keywords):
            work = function(*arguments, async_op=async_op, **keywords)
            if async_op:
                work.wait()

        yield call, layout


FOLDS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]


@on_both
@job(3)
def test_every_type_is_reduced_with_every_op(me, device):
    for dtype in [*INTEGERS, *FLOATS, torch.complex64, torch.complex128]:
        wide = torch.float64 if dtype.is_floating_point else dtype
        parts = [values(rank, (30,), "cpu", dtype).to(wide) for rank in range(3)]
        ops = list(FOLDS)[: 7 if dtype in INTEGERS else 1 if dtype.is_complex else 4]
        cases = [(op, functools.reduce(FOLDS[op], parts)) for op in ops]
        if dtype not in INTEGERS:
            cases += [(ReduceOp.AVG, sum(parts) / 3)]
            factors = [0.5, torch.tensor([0.5], device=device)][: 1 + (dtype == torch.float32)]
            cases += [(dist._make_nccl_premul_sum(f), sum(parts) / 2) for f in factors]
        for op, expected in cases:
            tensor, part = values(me.rank, (30,), device, dtype), values(0, (10,), device, dtype)
            dist.reduce_scatter_tensor(part, tensor, op)
            dist.all_reduce(tensor, op)
            expected = expected.to(dtype).to(wide)
            torch.testing.assert_close(tensor.cpu().to(wide), expected)
            torch.testing.assert_close(part.cpu().to(wide), expected.chunk(3)[me.rank])


@on_both
@pytest.mark.parametrize("shape", [(4, 5), (1, 0, 2), (300, 1001)], ids=str)
@job(3)
def test_every_collective_in_every_layout(me, device, shape):
    parts = [values(rank, shape, device) for rank in range(3)]
    own, total, zero = parts[me.rank], sum(parts), torch.zeros(shape, device=device)
    lists = [[part + 10 * to for to in range(3)] for part in parts]
    column = [row[me.rank] for row in lists]
    for call, lay in ways():
        call(dist.broadcast, tensor := lay(own), 1)
        same(tensor, parts[1])
        call(dist.all_reduce, tensor := lay(own))
        same(tensor, total)
        call(dist.reduce, tensor := lay(own), 2)
        same(tensor, total if me.rank == 2 else own)
        call(dist.all_gather, outputs := [lay(zero) for _ in parts], lay(own))
        same(outputs, parts)
        call(dist.all_gather_into_tensor, tensor := lay(torch.cat([zero] * 3)), lay(own))
        same(tensor, torch.cat(parts))
        outputs = [lay(zero) for _ in parts] if me.rank == 1 else None
        call(dist.gather, lay(own), outputs, 1)
        assert me.rank != 1 or same(outputs, parts) is None
        call(dist.scatter, tensor := lay(zero), [*map(lay, parts)] if me.rank == 0 else None, 0)
        same(tensor, own)
        call(dist.reduce_scatter, tensor := lay(zero), [*map(lay, lists[me.rank])])
        same(tensor, sum(column))
        call(dist.reduce_scatter_tensor, tensor := lay(zero), lay(torch.cat(lists[me.rank])))
        same(tensor, sum(column))
        call(dist.all_to_all, outputs := [lay(zero) for _ in parts], [*map(lay, lists[me.rank])])
        same(outputs, column)
        tensor = lay(torch.cat([zero] * 3))
        call(dist.all_to_all_single, tensor, lay(torch.cat(lists[me.rank])))
        same(tensor, torch.cat(column))
        call(dist.barrier)


@on_both
@job(3)
def test_a_column_is_written_and_its_neighbour_is_not(me, device):
    matrix = torch.tensor([[1.0, 5], [2, 6]], device=device) * (me.rank + 1)
    dist.reduce(matrix[:, 0], 0)
    dist.broadcast(matrix[:, 0], 0)
    same(matrix.cpu(), torch.tensor([[6.0, 5 * (me.rank + 1)], [12, 6 * (me.rank + 1)]]))


@on_both
@job(3)
def test_sizes_may_be_uneven(me, device):
    def block(sender, receiver):
        return values(3 * sender + receiver, ((sender + 2 * receiver) % 3, 2), device)

    sent = [block(me.rank, rank) for rank in range(3)]
    expected = [block(rank, me.rank) for rank in range(3)]
    for call, lay in ways():
        call(dist.all_to_all, outputs := [lay(t * 0) for t in expected], [*map(lay, sent)])
        same(outputs, expected)
        tensor = lay(torch.cat(expected) * 0)
        splits = [len(t) for t in expected], [len(t) for t in sent]
        call(dist.all_to_all_single, tensor, lay(torch.cat(sent)), *splits)
        same(tensor, torch.cat(expected))
        parts = [block(rank, 0) for rank in range(3)]
        call(dist.all_gather, outputs := [lay(t * 0) for t in parts], lay(parts[me.rank]))
        same(outputs, parts)
        call(dist.reduce_scatter, tensor := lay(parts[me.rank] * 0), [t + me.rank for t in parts])
        same(tensor, 3 * parts[me.rank] + 3)


@on_both
@job(2)
def test_coalesced_calls(me, device):
    def tensors(rank):
        return [values(rank, (n, 2), device) for n in (2, 0, 6)]

    sums = [a + b for a, b in zip(tensors(0), tensors(1), strict=True)]
    for async_ops, batched in itertools.product((False, True), (None, torch.device(device))):
        reduced, gathered = tensors(me.rank), [torch.cat([t, t]) * 0 for t in sums]
        scattered = [t[: len(t) // 2] * 0 for t in sums]
        for function, arguments in (
            (dist.all_reduce, zip(reduced, strict=False)),
            (dist.all_gather_into_tensor, zip(gathered, tensors(me.rank), strict=True)),
            (dist.reduce_scatter_tensor, zip(scattered, tensors(me.rank), strict=True)),
        ):
            with dist._coalescing_manager(device=batched, async_ops=async_ops) as batch:
                for each in arguments:
                    function(*each)
            batch.wait()
        same(reduced, sums)
        same(gathered, [torch.cat(pair) for pair in zip(tensors(0), tensors(1), strict=True)])
        same(scattered, [t.tensor_split(2)[me.rank] for t in sums])
    for op in list(FOLDS)[:4]:
        dist.all_reduce_coalesced(reduced := tensors(me.rank), op)
        same(reduced, list(map(FOLDS[op], tensors(0), tensors(1))))
    outputs = [[t * 0 for t in sums] for _ in range(2)]
    dist.all_gather_coalesced(outputs, tensors(me.rank))
    same(outputs, [tensors(0), tensors(1)])


@on_both
@job(3)
def test_messages(me, device):
    after, before = (me.rank + 1) % 3, (me.rank - 1) % 3
    for count in (0, 5, 3_000_000):
        inbox = [strided(torch.zeros(count, device=device)), torch.zeros(count, device=device)]
        own = values(me.rank, (count,), device)
        operations = [dist.P2POp(dist.isend, own, peer) for peer in (after, before)]
        operations += [dist.P2POp(dist.irecv, *p) for p in zip(inbox, (before, after), strict=True)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        same(inbox, [values(peer, (count,), device) for peer in (before, after)])
    tensor = torch.full((3,), me.rank, device=device)
    if me.rank < 2:
        assert dist.recv(tensor, 0, tag=5) == 0 if me.rank else dist.send(tensor, 1, tag=5) is None
    assert tensor.tolist() == [2 * (me.rank == 2)] * 3


@job(3)
def test_tags_and_any_source(me):
    inbox = [torch.zeros(1), torch.zeros(1)]
    batch = [dist.P2POp(dist.isend, torch.ones(1) * t, (me.rank + 1) % 3, tag=t) for t in (2, 1)]
    batch += [dist.P2POp(dist.irecv, inbox[t - 1], (me.rank - 1) % 3, tag=t) for t in (1, 2)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch)) and inbox == [1, 2]
    if me.rank:
        works = [dist.isend(torch.tensor([me.rank + tag]), 0, tag=tag) for tag in (10, 20)]
        assert all(work.wait() for work in works)
        return
    for tag in (20, 10):
        senders = [(dist.recv(got := torch.tensor([0]), tag=tag), got.item()) for _ in range(2)]
        assert sorted(senders) == [(1, 1 + tag), (2, 2 + tag)]


@needs_gpu
@job(2)
def test_a_cuda_receive_must_name_its_source(me):
    tensor = torch.full((3,), me.rank, device="cuda")
    with pytest.raises(dist.DistBackendError, match="must name its sender; pass src="):
        dist.recv(tensor)
    dist.recv(tensor, 0) if me.rank else dist.send(tensor, 1)
    assert tensor.tolist() == [0] * 3


@on_both
@job(2, joins=False)
def test_only_a_reduction_compares_dtypes(me, device):
    me.join(pg_options=torch_tutti.Options(on_failure="raise"))
    sent = torch.tensor([1.5], dtype=torch.float64, device=device)
    for move in (
        lambda t: dist.broadcast(t, 0),
        lambda t: (dist.send, dist.recv)[me.rank](t, 1 - me.rank),
    ):
        move(tensor := torch.zeros(2, dtype=torch.int32, device=device) if me.rank else sent)
        same(tensor.view(torch.float64), sent)
    with pytest.raises(dist.DistBackendError, match="different calls"):
        dist.all_reduce(tensor)
        dist.barrier()


@job(3)
def test_objects(me):
    names = [{"rank": "x" * 1000 * rank} for rank in range(3)]
    dist.all_gather_object(got := [None] * 3, names[me.rank])
    assert got == names
    dist.gather_object(names[me.rank], got := [None] * 3 if me.rank == 1 else None, 1)
    assert me.rank != 1 or got == names
    dist.broadcast_object_list(got := [names[me.rank]], 2)
    assert got == names[2:]
    dist.scatter_object_list(got := [None], names if me.rank == 0 else None, 0)
    assert got == [names[me.rank]]
    if me.rank < 2:
        dist.recv_object_list(got, 0) if me.rank else dist.send_object_list(got, 1)
        assert got == names[:1]


@on_both
@job(3)
def test_sparse_tensors_are_summed(me, device):
    dense = [values(rank, (9, 2), device) * (rank > 0) for rank in range(3)]
    for (call, _), dimensions in zip(ways(), (1, 2, 2, 1), strict=True):
        call(dist.all_reduce, tensor := dense[me.rank].to_sparse(dimensions))
        same(tensor.to_dense(), sum(dense))
    with pytest.raises(dist.DistBackendError, match="differ in shape"):
        dist.all_reduce(torch.ones(1 + me.rank, device=device).to_sparse())


@on_both
@job(2)
def test_futures_yield_the_result_and_may_wait_for_later_ones(me, device):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    for _ in range(20):
        work = dist.all_reduce(torch.ones(3, device=device), async_op=True)
        assert work.get_future().then(again).wait().tolist() == [4] * 3
        assert work.wait() and work.result()[0].tolist() == [4] * 3


@job(2)
def test_an_asynchronous_call_advances_while_its_rank_computes(me):
    tensor = torch.ones(8_000_000)
    work = dist.all_reduce(tensor, async_op=True)
    if me.rank == 1:
        work.wait()
    me.meet()
    work.wait()
    assert tensor.eq(2).all() and work.is_completed()
    # Nobody keeps this tensor or waits for this call.
    dist.all_reduce(torch.ones(8_000_000), async_op=True)


@job(2)
def test_a_wait_that_times_out_leaves_the_call_going(me):
    if me.rank == 1:
        me.meet()
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed()
        me.meet()
    assert work.wait() and tensor.item() == 2


@job(2)
def test_tags_take_31_bits(me):
    tags = [0, 1 << 24, (1 << 31) - 1]
    if me.rank == 0:
        for work in [dist.isend(torch.tensor([tag]), 1, tag=tag) for tag in tags]:
            work.wait()
        return
    for tag in reversed(tags):
        dist.recv(got := torch.tensor([-1]), 0, tag=tag)
        assert got.item() == tag


@job(2)
def test_calls_on_one_tensor_keep_their_order(me):
    tensor = torch.full((1 << 22,), me.rank + 1.0)
    works = [dist.all_reduce(tensor, async_op=True), dist.all_reduce(tensor[-2:], async_op=True)]
    dist.all_reduce(tensor[-1:])
    assert tensor[-3:].tolist() == [3, 6, 12] and all(work.wait() for work in works)


@pytest.mark.parametrize("ending", ["barrier", "async barrier", "destroy"])
@job(2)
def test_a_large_call_that_a_small_one_overtakes_is_not_left_behind(me, ending):
    parts = [torch.zeros(1 << 24) for _ in range(2)]
    large = dist.all_gather(parts, torch.full((1 << 24,), me.rank + 1.0), async_op=True)
    dist.all_reduce(torch.ones(1), async_op=True)
    if ending == "destroy":
        dist.destroy_process_group()
    elif work := dist.barrier(async_op=ending == "async barrier"):
        work.wait()
    assert large.is_completed() and [part[-1].item() for part in parts] == [1, 2]


@job(2)
def test_bad_arguments_are_named_and_leave_the_group_usable(me):
    one = torch.ones(2)
    for error, words, call in (
        (ValueError, "4 elements", lambda: dist.all_gather_into_tensor(torch.ones(6), one)),
        (ValueError, "each of the 2", lambda: dist.all_to_all([one], [one, one])),
        (RuntimeError, "[Ss]plit", lambda: dist.all_to_all_single(one, one * 1, [1, 5], [1, 1])),
        (dist.DistBackendError, "band", lambda: dist.all_reduce(one, ReduceOp.BAND)),
        (dist.DistBackendError, "e8m0", lambda: dist.all_reduce(one.to(torch.float8_e8m0fnu))),
        (dist.DistBackendError, "tag", lambda: dist.send(one, 1 - me.rank, tag=-1)),
    ):
        with pytest.raises(error, match=words):
            call()
    dist.all_reduce(one)
    assert one.tolist() == [2, 2]


def is_shared(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:tutti" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


@on_both
@job(2)
def test_shared_tensors(me, device):
    tensor = torch_tutti.empty(1000, 300, dtype=torch.bfloat16, device=device).fill_(me.rank + 1)
    dist.all_reduce(tensor)
    same(tensor, torch.full((1000, 300), 3, dtype=torch.bfloat16, device=device))
    assert is_shared(tensor) == (device == "cpu") and not is_shared(torch.ones(300000))
    address = tensor.data_ptr()
    del tensor
    assert (tensor := torch_tutti.empty((300, 500), device=device)).data_ptr() == address
    assert torch_tutti.empty(0, device=device).shape == (0,)
    dist.destroy_process_group()
    torch_tutti.empty_cache()
    assert tensor.fill_(1).sum() == 150000


class Shared(torch.utils.data.Dataset):
    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.tensor = self.tensor.clone()  # which frees the shared one in this worker
        with pytest.raises(dist.DistBackendError, match="forked"):
            dist.barrier()
        return self.tensor[index], os.getpid()


@job(2)
def test_forked_loader_workers_do_no_harm(me):
    data = Shared(torch_tutti.empty(100000).fill_(1))
    for _ in range(2):
        for value, pid in torch.utils.data.DataLoader(data, num_workers=2):
            dist.all_reduce(value, async_op=True).get_future().wait()
            assert value.item() == 2 and pid.item() != os.getpid()
    assert data.tensor.sum() == 100000


@needs_gpu
@job(2)
def test_cuda_calls_follow_streams_and_never_block_the_host(me):
    group = dist.new_group(pg_options=torch_tutti.Options(is_high_priority_stream=True))
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for attempt, async_op in enumerate((False, True, False, True)):
        with torch.cuda.stream(first):
            tensor = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(400_000_000)
            work = dist.all_reduce(tensor.fill_(1), group=group, async_op=async_op)
            assert attempt < 2 or not first.query()
        with torch.cuda.stream(second if async_op else first):
            result = work.get_future().wait()[0] if async_op else tensor
            assert result.sum().item() == 2 << 20
    # The input's memory must not be given to another tensor while the call still reads it.
    torch.cuda._sleep(100_000_000 * me.rank)
    output = torch.zeros(2 << 20, device="cuda")
    work = dist.all_gather_into_tensor(output, torch.ones(1 << 20, device="cuda"), async_op=True)
    torch.zeros(1 << 20, device="cuda")
    assert work.wait() and output.sum().item() == 2 << 20


@needs_gpu
@job(2)
def test_cuda_calls_replay_in_a_graph_and_from_a_memory_pool(me):
    pool = torch.cuda.MemPool(dist.group.WORLD._get_backend(torch.device("cuda")).mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.zeros(1000, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
        dist.all_reduce(tensor.add_(1), async_op=True).wait()
    for value in range(3):
        tensor.fill_(value)
        graph.replay()
        dist.all_reduce(tensor)
        assert tensor.eq(8 * value + 4).all()
