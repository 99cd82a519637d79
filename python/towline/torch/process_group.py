"""torch's calls, checked and turned into the algorithms on bytes."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import Error
from . import collectives
from .profiling import begin_span, is_profiling
from .ranks import Exchange, Ranks, open_groups
from .tensors import Outputs, check, check_alike, copy_of, finish_reduction, read, reduction_of
from .work import Collective, Schedule, Transfer

Tensors = list[torch.Tensor]
_TAG_BITS = 0xFFFF_FFFF
# For a group that the program has not destroyed. Its peers' threads answer at once, unless they are stopped.
_EXIT_TIMEOUT_S = 5


class ProcessGroup(dist.ProcessGroup):
    """Its methods are those that `torch.distributed` calls. Each group has a worker of its own, with a progress thread."""

    def __init__(self, options: Any, backend_options: object = None) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._rank: int = options.group_rank
        self._size: int = options.group_size
        self._timeout: float = options.timeout.total_seconds()
        self._name, self._description = options.group_id, ""
        self._ranks = Ranks(options.store, self._rank, self._size, options.global_ranks_in_group, self._timeout)
        self._schedule = Schedule()
        weakref.finalize(self, self._schedule.close)

    def getBackendName(self) -> str:
        return "towline"

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def shutdown(self) -> None:
        """Finishes the collectives that have been started, and closes in order."""
        last = Collective("shutdown", lambda: None, [])
        self._schedule.submit(last, caller_waits=True)
        last.wait()
        self._schedule.close()
        with contextlib.suppress(Error):  # The ranks that needed what a lost peer lacks are told so themselves.
            self._ranks.worker.close()

    def abort(self) -> None:
        self._schedule.close()
        self._ranks.worker.abort()

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Transfer:
        endpoint = self._ranks.endpoints[self._checked(dstRank)]
        request = endpoint.send(read(_only(tensors)), tag & _TAG_BITS)
        return Transfer(self._ranks, request, dstRank, tensors, None, self._timeout)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Transfer:
        outputs = Outputs()
        request = self._ranks.endpoints[self._checked(srcRank)].receive_into(outputs(_only(tensors)), tag & _TAG_BITS)
        return Transfer(self._ranks, request, srcRank, tensors, outputs, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Transfer:
        outputs = Outputs()
        request = self._ranks.worker.receive_into(outputs(_only(tensors)), tag & _TAG_BITS)
        return Transfer(self._ranks, request, None, tensors, outputs, self._timeout)

    def barrier(self, opts: Any = None) -> Collective:
        return self._start("barrier", [], opts, lambda group, _: collectives.barrier(group))

    def broadcast(self, tensors: Any, opts: Any = None, *, root: int | None = None) -> Collective:
        tensors = _as_list(tensors)
        source = self._root(opts if root is None else root)
        index = getattr(opts, "rootTensor", 0)
        check(tensors)

        def run(group: Exchange, output: Outputs) -> None:
            data = read(tensors[index]) if group.rank == source else output(tensors[index])
            collectives.broadcast(group, data, source)
            for other in tensors[:index] + tensors[index + 1 :]:
                output(other)[:] = data

        return self._start("broadcast", tensors, opts, run)

    def allreduce(self, tensors: Any, opts: Any = None, *, op: Any = None) -> Collective:
        tensors = _as_list(tensors)
        op = _op_of(opts if op is None else op)
        if tensors[0].is_sparse:
            return self._allreduce_sparse(tensors, op, opts)
        check(tensors)
        reduction = reduction_of(op, tensors[0].dtype)

        def run(group: Exchange, output: Outputs) -> None:
            data, *others = map(output, tensors)
            for other in others:
                reduction.combine(data, other)
            collectives.allreduce(group, data, reduction)
            finish_reduction(data, op, tensors[0].dtype, group.size * len(tensors))
            for other in others:
                other[:] = data

        return self._start("all_reduce", tensors, opts, run)

    def _allreduce_sparse(self, tensors: Tensors, op: dist.ReduceOp, opts: Any) -> Collective:
        if op.op != dist.ReduceOp.SUM:  # type: ignore[attr-defined]
            raise ValueError("sparse tensors can only be summed")

        def run(group: Exchange, output: Outputs) -> None:
            mine = sum(tensors[1:], tensors[0]).detach().coalesce()
            counts = torch.full((group.size,), mine._nnz())
            collectives.allgather(group, collectives.split(output(counts), group.size))
            indices = [mine.indices().new_empty((mine.sparse_dim(), count)) for count in counts.tolist()]
            values = [mine.values().new_empty((count, *mine.values().shape[1:])) for count in counts.tolist()]
            for parts, own in (indices, mine.indices()), (values, mine.values()):
                parts[group.rank].copy_(own)
                collectives.allgather(group, [output(part) for part in parts])
            total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), mine.shape, check_invariants=True)
            with torch.no_grad():
                for tensor in tensors:
                    tensor.copy_(total.coalesce())

        return self._start("all_reduce", tensors, opts, run)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Collective:
        check_alike(tensors, _as_list(tensors)[0], len(tensors), "the tensors")
        op = _op_of(opts)
        reduction = reduction_of(op, tensors[0].dtype)

        def run(group: Exchange, output: Outputs) -> None:
            views = [output(tensor) for tensor in tensors]
            joined = memoryview(bytearray().join(views))
            collectives.allreduce(group, joined, reduction)
            finish_reduction(joined, op, tensors[0].dtype, group.size)
            for view, part in zip(views, _cut(joined, [len(view) for view in views]), strict=True):
                view[:] = part

        return self._start("all_reduce", tensors, opts, run)

    def reduce(self, tensors: Any, opts: Any = None) -> Collective:
        tensor, root, op = _only(_as_list(tensors)), self._root(opts), _op_of(opts)
        reduction = reduction_of(op, tensor.dtype)

        def run(group: Exchange, output: Outputs) -> None:
            data = output(tensor) if group.rank == root else copy_of(read(tensor))
            collectives.reduce(group, data, root, reduction)
            finish_reduction(data, op, tensor.dtype, group.size)

        return self._start("reduce", [tensor], opts, run)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Collective:
        if isinstance(input_tensors, torch.Tensor):
            output_tensors, input_tensors = [output_tensors], [input_tensors]
        (outputs,) = output_tensors
        return self._allgather_each([outputs], [_only(input_tensors)], outputs, opts)

    def allgather_coalesced(self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None) -> Collective:
        if any(len(outputs) != len(input_list) for outputs in output_lists):
            raise ValueError(f"each rank's list of outputs must have {len(input_list)} tensors, as that of the inputs has")
        by_input = [[outputs[index] for outputs in output_lists] for index in range(len(input_list))]
        return self._allgather_each(by_input, input_list, list(itertools.chain(*output_lists)), opts)

    def _allgather_each(self, output_lists: list[Tensors], inputs: Tensors, results: Tensors, opts: Any) -> Collective:
        check(inputs)
        for outputs, mine in zip(output_lists, inputs, strict=True):
            check_alike(outputs, mine, self._size, "the outputs")
            _check_count(outputs[self._rank], mine.numel(), "this rank's output")

        def run(group: Exchange, output: Outputs) -> None:
            for outputs, mine in zip(output_lists, inputs, strict=True):
                _gather_into(group, [output(tensor) for tensor in outputs], mine)

        return self._start("all_gather", results, opts, run, inputs)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Collective:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Collective:
        self._check_wholes(outputs, inputs, "the output")

        def run(group: Exchange, output: Outputs) -> None:
            for whole, mine in zip(outputs, inputs, strict=True):
                _gather_into(group, collectives.split(output(whole), group.size), mine)

        return self._start("all_gather", outputs, opts, run, inputs)

    def gather(self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None) -> Collective:
        mine, root = _only(input_tensors), self._root(opts)
        outputs = self._parts_at(root, output_tensors, mine, "the outputs")

        def run(group: Exchange, output: Outputs) -> None:
            collectives.gather(group, [output(tensor) for tensor in outputs], read(mine), root)

        return self._start("gather", outputs, opts, run, [mine])

    def scatter(self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None) -> Collective:
        mine, root = _only(output_tensors), self._root(opts)
        inputs = self._parts_at(root, input_tensors, mine, "the inputs")

        def run(group: Exchange, output: Outputs) -> None:
            collectives.scatter(group, output(mine), [read(tensor) for tensor in inputs], root)

        return self._start("scatter", [mine], opts, run)

    def reduce_scatter(self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None) -> Collective:
        check(output_tensors)
        for mine, inputs in zip(output_tensors, input_tensors, strict=True):
            check_alike(inputs, mine, self._size, "the inputs")
            _check_count(inputs[self._rank], mine.numel(), "this rank's input")
        return self._reduce_scatter_each(output_tensors, lambda index: [read(part) for part in input_tensors[index]], opts)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Collective:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Collective:
        self._check_wholes(inputs, outputs, "the input")
        return self._reduce_scatter_each(outputs, lambda index: collectives.split(read(inputs[index]), self._size), opts)

    def _reduce_scatter_each(self, outputs: Tensors, parts_of: Callable[[int], list[memoryview]], opts: Any) -> Collective:
        op = _op_of(opts)
        reductions = [reduction_of(op, mine.dtype) for mine in outputs]

        def run(group: Exchange, output: Outputs) -> None:
            for index, (mine, reduction) in enumerate(zip(outputs, reductions, strict=True)):
                parts = [copy_of(part) for part in parts_of(index)]
                collectives.reduce_scatter(group, parts, reduction)
                finish_reduction(parts[group.rank], op, mine.dtype, group.size)
                output(mine)[:] = parts[group.rank]

        return self._start("reduce_scatter", outputs, opts, run)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Collective:
        for tensors, what in (input_tensors, "the inputs"), (output_tensors, "the outputs"):
            check_alike(tensors, _as_list(input_tensors)[0], self._size, what)
        _check_count(output_tensors[self._rank], input_tensors[self._rank].numel(), "this rank's output")

        def run(group: Exchange, output: Outputs) -> None:
            collectives.alltoall(group, [output(part) for part in output_tensors], [read(part) for part in input_tensors])

        return self._start("all_to_all", output_tensors, opts, run)

    def all_to_all_single(
        self, output: torch.Tensor, input: torch.Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Collective:
        check_alike([output, input], input, 2, "the tensors")
        incoming, outgoing = self._split_bytes(output, output_splits), self._split_bytes(input, input_splits)
        if incoming[self._rank] != outgoing[self._rank]:
            raise ValueError("the split that this rank sends itself differs from the one that it receives")

        def run(group: Exchange, writable: Outputs) -> None:
            data = copy_of(read(input)) if output.data_ptr() == input.data_ptr() else read(input)
            collectives.alltoall(group, _cut(writable(output), incoming), _cut(data, outgoing))

        return self._start("all_to_all", [output], opts, run, [input])

    # Their names in earlier releases of torch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start(
        self,
        name: str,
        results: Tensors,
        opts: Any,
        algorithm: Callable[[Exchange, Outputs], None],
        inputs: Tensors | None = None,
    ) -> Collective:
        """A profile shows the shapes of `inputs`, if those are not the results."""
        ranks, timeout = self._ranks, self._timeout
        if (given := getattr(opts, "timeout", None)) is not None and given.total_seconds() > 0:
            timeout = given.total_seconds()

        end_span = begin_span(name, results if inputs is None else inputs) if is_profiling() else None

        def run() -> None:
            outputs = Outputs()
            try:
                with ranks.collective(name, timeout) as group:
                    algorithm(group, outputs)
                outputs.commit()
            finally:
                if end_span is not None:
                    end_span()

        collective = Collective(name, run, results)
        self._schedule.submit(collective, caller_waits=end_span is None and not getattr(opts, "asyncOp", True))
        return collective

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return rank

    def _root(self, opts: Any) -> int:
        return self._checked(opts if isinstance(opts, int) else getattr(opts, "rootRank", 0))

    def _parts_at(self, root: int, lists: list[Tensors], mine: torch.Tensor, what: str) -> Tensors:
        if self._rank != root:
            return []
        parts = lists[0] if lists else []
        check_alike(parts, mine, self._size, what)
        for part in parts:
            _check_count(part, mine.numel(), f"each of {what}")
        return parts

    def _check_wholes(self, wholes: Tensors, parts: Tensors, what: str) -> None:
        for whole, part in zip(wholes, parts, strict=True):
            check_alike([whole, part], part, 2, "the tensors")
            _check_count(whole, self._size * part.numel(), what)

    def _split_bytes(self, tensor: torch.Tensor, rows: Sequence[int]) -> list[int]:
        total = len(tensor)
        rows = rows or [total // self._size] * self._size
        if len(rows) != self._size or sum(rows) != total or min(rows) < 0:
            raise ValueError(f"{total} rows cannot be split among {self._size} ranks as {list(rows)}")
        return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in rows]


def _as_list(tensors: torch.Tensor | Tensors) -> Tensors:
    if isinstance(tensors, torch.Tensor):
        return [tensors]
    if not tensors:
        raise ValueError("the list of tensors is empty")
    return list(tensors)


def _only(tensors: Tensors) -> torch.Tensor:
    if len(tensors) != 1:
        raise ValueError(f"this operation takes one tensor, not {len(tensors)}")
    check(tensors)
    return tensors[0]


def _op_of(opts: Any) -> dist.ReduceOp:
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return op if isinstance(op, dist.ReduceOp) and hasattr(op, "op") else dist.ReduceOp(op)


def _check_count(tensor: torch.Tensor, count: int, what: str) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{what} must have {count} elements, not {tensor.numel()}")


def _cut(data: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    return [data[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _gather_into(group: Exchange, parts: list[memoryview], mine: torch.Tensor) -> None:
    parts[group.rank][:] = read(mine)
    collectives.allgather(group, parts)


@atexit.register
def _close_at_exit() -> None:
    """A send is done once its bytes have left, and only a close makes sure that they arrive."""
    for ranks in list(open_groups):
        with contextlib.suppress(Error):
            ranks.worker.close(_EXIT_TIMEOUT_S)
