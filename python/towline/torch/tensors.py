"""Tensors as bytes, and reductions on those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .collectives import Reduction

_Op = dist.ReduceOp
_COMBINE: dict[Any, Callable[..., torch.Tensor]] = {
    _Op.SUM: torch.add,
    _Op.AVG: torch.add,
    _Op.PRODUCT: torch.mul,
    _Op.MIN: torch.minimum,
    _Op.MAX: torch.maximum,
    _Op.BAND: torch.bitwise_and,
    _Op.BOR: torch.bitwise_or,
    _Op.BXOR: torch.bitwise_xor,
}


def check(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            raise ValueError(f"the towline backend takes dense CPU tensors, not one with {tensor.layout} on {tensor.device}")
        if tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size()) and tensor.numel():
            raise ValueError(f"this {type(tensor).__name__} has no memory of its own")


def check_alike(tensors: Sequence[torch.Tensor], model: torch.Tensor, count: int, what: str) -> None:
    if len(tensors) != count:
        raise ValueError(f"{what} must be {count} tensors, one for each rank, not {len(tensors)}")
    check(tensors)
    for tensor in tensors:
        if tensor.dtype != model.dtype:
            raise ValueError(f"{what} have the type {tensor.dtype}, which is not {model.dtype}")


def _view(tensor: torch.Tensor) -> memoryview:
    return _native.view_at(tensor.data_ptr(), tensor.nbytes, tensor)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def read(tensor: torch.Tensor) -> memoryview:
    """Its elements in C's order. They are copied only if they do not lie so."""
    return _view(tensor if _is_plain(tensor) else tensor.detach().resolve_conj().resolve_neg().contiguous())


def copy_of(data: memoryview) -> memoryview:
    copy = _native.allocate(len(data))
    copy[:] = data
    return copy


class Outputs:
    """Gives the bytes of tensors that are to be written, and `commit`s those that needed a copy."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(self, tensor: torch.Tensor) -> memoryview:
        if _is_plain(tensor):
            return _view(tensor)
        copy = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self._copies.append((tensor, copy))
        return _view(copy)

    def commit(self) -> None:
        for tensor, copy in self._copies:
            with torch.inference_mode():  # As for the others, autograd is not told.
                tensor.data.copy_(copy)


def reduction_of(op: dist.ReduceOp, dtype: torch.dtype) -> Reduction:
    kind = op.op  # type: ignore[attr-defined]
    function = _COMBINE.get(kind)
    if function is None:
        raise ValueError(f"the towline backend has no {kind}")
    if kind in (_Op.BAND, _Op.BOR, _Op.BXOR) and (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"cannot use {kind} with {dtype}, which is not integral")
    if kind == _Op.AVG and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"cannot use {kind} with {dtype}, which is integral")

    def combine(ours: memoryview, theirs: memoryview) -> None:
        if ours:
            result = torch.frombuffer(ours, dtype=dtype)
            function(result, torch.frombuffer(theirs, dtype=dtype), out=result)

    return Reduction(dtype.itemsize, combine)


def finish_reduction(data: memoryview, op: dist.ReduceOp, dtype: torch.dtype, ranks: int) -> None:
    if op.op == _Op.AVG and data:  # type: ignore[attr-defined]
        torch.frombuffer(data, dtype=dtype).div_(ranks)
