"""Operations as torch's profilers show them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def begin_span(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Returns what ends it. Call that on another thread: only then may a span overlap the caller's later ones."""
    record = torch._C._autograd._record_function_with_args_enter(f"towline:{name}", *tensors)
    ended: torch.futures.Future[Any] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)
    return lambda: ended.set_result(None)
