"""The backend beside Gloo. Ranks are forked from one server, which has imported torch once."""

import copy
import datetime
import multiprocessing
import os
import signal
import time
import traceback

import pytest
import torch
import torch.distributed as dist
from programs import PATIENCE_S
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from towline.torch import RankError

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch.distributed.pipelining", "torch._dynamo", "pytest", "towline.torch"])
Op = dist.ReduceOp
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64]
# Empty, fewer than the ranks, short, and long enough for rings of several segments.
COUNTS = [0, 1, 1000, 1_500_001]


def run_rank(body, rank, size, store, environment, outcomes):
    os.environ.update(environment)
    try:
        dist.init_process_group("towline", store.as_uri(), rank=rank, world_size=size)
        body(rank, size)
        dist.destroy_process_group()
        outcomes.put((rank, "ok"))
    except BaseException:
        outcomes.put((rank, traceback.format_exc()))


def run_ranks(body, size, folder, *, dead=(), **environment):
    outcomes = PROCESSES.Queue()
    ranks = [PROCESSES.Process(target=run_rank, args=(body, rank, size, folder / "store", environment, outcomes))
             for rank in range(size)]
    for process in ranks:
        process.start()
    try:
        for _ in range(size - len(dead)):
            rank, outcome = outcomes.get(timeout=PATIENCE_S)
            assert outcome == "ok", f"rank {rank}: {outcome}"
        for rank, process in enumerate(ranks):
            process.join(PATIENCE_S)
            assert process.exitcode == (-signal.SIGKILL if rank in dead else 0)
    finally:
        for process in ranks:
            process.kill()


def values(rank, count, dtype=torch.float32):
    """Small whole numbers, so that no order of reducing them rounds."""
    return torch.randint(0, 4, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def agree(gloo, collective, *arguments, compare=True, **options):
    """Runs it on both backends, each with its own copy of the tensors."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    collective(*ours, **options)
    collective(*theirs, group=gloo, **options)
    if compare:
        torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)


def gather_into(parts, mine, root, group=None):
    dist.gather(mine, parts, root, group)


def collectives(rank, size):
    gloo = dist.new_group(backend="gloo")
    for dtype in FLOATS + INTEGERS:
        for op in [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX] + ([Op.BAND, Op.BOR, Op.BXOR] if dtype in INTEGERS else []):
            agree(gloo, dist.all_reduce, values(rank, 100, dtype), op=op)
    agree(gloo, dist.all_reduce, values(rank, 100, torch.complex64))
    agree(gloo, dist.all_reduce, values(rank, 100).reshape(10, 10).to_sparse(1))
    averaged = torch.tensor([rank * 2.0])
    dist.all_reduce(averaged, Op.AVG)
    assert averaged.item() == size - 1

    for count in COUNTS:
        mine, root = values(rank, count), count % size
        each = [values(rank * size + other, count) for other in range(size)]
        agree(gloo, dist.all_reduce, mine)
        agree(gloo, dist.broadcast, mine, root)
        agree(gloo, dist.reduce, mine, root, op=Op.MAX, compare=rank == root)
        agree(gloo, dist.all_gather, each, mine)
        agree(gloo, gather_into, each if rank == root else None, mine, root)
        agree(gloo, dist.scatter, mine, each if rank == root else None, root)
        if count:
            agree(gloo, dist.all_gather_into_tensor, torch.cat(each), mine)
            agree(gloo, dist.reduce_scatter_tensor, mine, torch.cat(each))
            agree(gloo, dist.reduce_scatter, mine, each)
            agree(gloo, dist.all_to_all_single, torch.zeros(size * count), torch.cat(each))
    splits = [rank + other for other in range(size)]
    agree(gloo, dist.all_to_all_single, torch.zeros(sum(splits), 2), values(rank, 2 * sum(splits)).view(-1, 2), splits, splits)
    agree(gloo, dist.all_reduce_coalesced, [values(rank, 3), values(rank, 50_000)])
    agree(gloo, dist.all_gather_coalesced, [[torch.zeros(3), torch.zeros(5)] for _ in range(size)],
          [values(rank, 3), values(rank, 5)])

    names = [None] * size
    dist.all_gather_object(names, f"rank {rank}")
    assert names == [f"rank {other}" for other in range(size)]
    strided = torch.ones(4, 4, requires_grad=True)
    dist.all_reduce(strided.detach()[:, 0])
    assert strided.sum(0).tolist() == [4 * size, 4, 4, 4]
    with pytest.raises(ValueError, match="not integral"):
        dist.all_reduce(torch.ones(1), Op.BAND)


def training(rank, size):
    def layer(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.Tanh())

    def ddp(group):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(layer(rank), layer(size)), process_group=group,
                                                          bucket_cap_mb=0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(values(rank + step, 800).view(4, 200)).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    def pipeline(group):
        module = layer(rank)
        stage = PipelineStage(module, rank, size, torch.device("cpu"), group=group)
        schedule = Schedule1F1B(stage, n_microbatches=8, loss_fn=torch.nn.functional.mse_loss)
        batch = values(0, 3200).view(16, 200)
        schedule.step(*([batch] if rank == 0 else []), target=batch if rank == size - 1 else None)
        return [parameter.grad for parameter in module.parameters()]

    gloo = dist.new_group(backend="gloo")
    torch.testing.assert_close(ddp(None), ddp(gloo))
    torch.testing.assert_close(pipeline(None), pipeline(gloo), rtol=0, atol=0)


def against_gloo(rank, size):
    collectives(rank, size)
    training(rank, size)


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "tcp"), (4, "shm")])
def test_collectives_ddp_and_a_pipeline_give_gloos_results(size, transport, tmp_path):
    run_ranks(against_gloo, size, tmp_path, TOWLINE_TRANSPORTS=transport)


def many_ranks(rank, size):
    for root, count in (0, 5), (3, 5), (size - 1, 1_000_000):
        data = values(rank, count)
        dist.broadcast(data, root)
        assert torch.equal(data, values(root, count))
        dist.reduce(data, root)
        dist.all_reduce(data)
        assert torch.equal(data, (2 * size - 1) * values(root, count))


def test_trees_and_rings_on_more_ranks(tmp_path):
    run_ranks(many_ranks, 7, tmp_path)


def point_to_point_and_subgroups(rank, size):
    if rank == 0:
        word = torch.zeros(1)
        assert sorted((dist.recv(word, tag=-5), word.item()) for _ in range(size - 1)) == [(1, 1), (2, 2)]
    else:
        dist.send(torch.tensor([float(rank)]), 0, tag=-5)

    # Nothing is called while these run.
    outgoing, incoming, total = values(rank, 2_000_000), torch.zeros(2_000_000), torch.ones(2_000_000)
    works = [dist.isend(outgoing, (rank + 1) % size), dist.irecv(incoming, (rank - 1) % size),
             dist.all_reduce(total, async_op=True)]
    while not (torch.equal(incoming, values((rank - 1) % size, 2_000_000)) and bool((total == size).all())):
        time.sleep(0.01)
    assert all(work.wait() for work in works)

    def nested(future):
        dist.all_reduce(future.value()[0])
        return future.value()[0].item()

    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(nested).wait() == size * size

    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(5))
        for work in [dist.isend(torch.ones(7), (rank + 1) % size), dist.irecv(torch.ones(7), (rank - 1) % size)]:
            work.wait()
    spans = {event.name: event.input_shapes for event in profile.events() if event.name.startswith("towline:")}
    assert spans == {"towline:all_reduce": [[5]], "towline:send": [[7]], "towline:recv": [[7]]}

    ends = dist.new_group([0, size - 1])
    if rank != 1:
        word = torch.tensor([rank])
        dist.broadcast(word, size - 1, ends)
        assert word.item() == size - 1
        dist.destroy_process_group(ends)


def test_any_source_asynchronous_work_and_subgroups(tmp_path):
    run_ranks(point_to_point_and_subgroups, 3, tmp_path)


def timeouts_and_mismatches(rank, size):
    impatient, other, third = dist.new_group(), dist.new_group(), dist.new_group()
    if rank == 0:
        with pytest.raises(TimeoutError, match="timeout waiting for rank 1"):
            dist.barrier(impatient, timeout=datetime.timedelta(milliseconds=50))
    dist.barrier()
    with pytest.raises(RankError, match="barrier on rank 0 failed: reached its timeout"):
        for _ in range(2):  # Rank 0 had done its part of the first.
            dist.barrier(impatient)
    with pytest.raises(RankError, match="in another collective"):
        dist.all_reduce(torch.ones(1), group=third) if rank else dist.all_gather([torch.ones(1)] * 2, torch.ones(1), third)
    with pytest.raises(RankError, match=r"larger tensor|tensors differ"):
        dist.all_reduce(torch.ones(1 + rank), group=other)


def test_a_timeout_or_a_mismatch_is_told_to_both_ranks(tmp_path):
    run_ranks(timeouts_and_mismatches, 2, tmp_path)


def one_dies_and_one_is_late(rank, size):
    spare = dist.new_group()
    dist.barrier()
    if rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    for other in (0, 1) if rank == 3 else ():
        dist.recv(torch.ones(1), other, group=spare)
    with pytest.raises(RankError, match="lost rank 2"):
        dist.all_reduce(torch.ones(1_000_000))
    if rank != 3:
        dist.send(torch.ones(1), 3, group=spare)


def test_survivors_do_not_wait_for_a_late_rank_to_learn_of_a_death(tmp_path):
    run_ranks(one_dies_and_one_is_late, 4, tmp_path, dead=[2])


def test_tensors_whose_memory_is_not_their_values_are_refused(pair):
    freed = torch.ones(1000)
    tail = freed[500:]
    freed.untyped_storage().resize_(0)
    conjugate = torch.tensor([1 + 2j]).conj()
    for tensor in freed, tail, torch._efficientzerotensor(4), conjugate, conjugate.imag:
        with pytest.raises(ValueError, match=r"no memory|conjugate"):
            pair.to_there.send(tensor)
    send = pair.to_here.send(torch.ones(3, dtype=torch.bfloat16))
    into = torch.zeros(3, dtype=torch.bfloat16)
    pair.to_there.receive_into(into).wait()
    assert (send.wait(), into.tolist()) == (None, [1, 1, 1])


def one_dies(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    loss = model(torch.ones(2)).sum()
    spare = dist.new_group()
    for group in None, spare:
        dist.barrier(group)
    if rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    # In a ring, most ranks exchange nothing with it.
    for depends_on_it in (lambda: dist.all_reduce(torch.ones(1_000_000)), lambda: dist.recv(torch.ones(1), group=spare),
                          lambda: dist.recv(torch.ones(1), 2, group=spare), loss.backward):
        with pytest.raises(RuntimeError, match="lost rank 2"):
            depends_on_it()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_survivor_names_the_rank_that_died_and_can_exit(transport, tmp_path):
    run_ranks(one_dies, 5, tmp_path, dead=[2], TOWLINE_TRANSPORTS=transport)
