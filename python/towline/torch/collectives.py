"""The algorithms, on bytes. For n bytes and p ranks, each docstring gives the steps and what a rank sends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _native
from .ranks import Exchange, Pending

# Below this, the number of steps counts for more than the bytes.
_SHORT_BYTES = 64 << 10
# A ring reduces this much at a time, while it is still in the cache.
_SEGMENT_BYTES = 256 << 10
_SEGMENTS_IN_FLIGHT = 4


class Reduction(NamedTuple):
    item_bytes: int
    combine: Callable[[memoryview, memoryview], None]
    """Folds the second into the first."""


def split(data: memoryview, parts: int, item_bytes: int = 1) -> list[memoryview]:
    items = len(data) // item_bytes
    return [data[items * part // parts * item_bytes : items * (part + 1) // parts * item_bytes] for part in range(parts)]


def barrier(group: Exchange) -> None:
    """Dissemination: log p steps."""
    nothing, distance = memoryview(bytearray()), 1
    while distance < group.size:
        group.swap(nothing, (group.rank + distance) % group.size, nothing, (group.rank - distance) % group.size)
        distance *= 2


def _binomial_tree(group: Exchange, root: int) -> tuple[int | None, list[int]]:
    """This rank's parent, and its children with the largest subtree first."""
    place = (group.rank - root) % group.size
    reach = place & -place or 1 << (group.size - 1).bit_length()
    distances = [reach >> shift for shift in range(1, reach.bit_length())]
    children = [(group.rank + distance) % group.size for distance in distances if place + distance < group.size]
    return (group.rank - reach) % group.size if place else None, children


def broadcast(group: Exchange, data: memoryview, root: int) -> None:
    """A binomial tree: log p steps of n. If it is long and there are many ranks, a scatter and a ring: 2n."""
    if len(data) >= _SEGMENT_BYTES * group.size and group.size > 4:
        parts = split(data, group.size)
        scatter(group, parts[group.rank], parts, root)
        allgather(group, parts)
        return
    parent, children = _binomial_tree(group, root)
    if parent is not None:
        group.finish([group.receive(data, parent)])
    group.finish([group.send(data, child) for child in children])


def scatter(group: Exchange, mine: memoryview, parts: Sequence[memoryview], root: int) -> None:
    """The root sends each part straight to its rank."""
    if group.rank != root:
        group.finish([group.receive(mine, root)])
        return
    sends = [group.send(part, rank) for rank, part in enumerate(parts) if rank != root]
    mine[:] = parts[root]
    group.finish(sends)


def gather(group: Exchange, parts: Sequence[memoryview], mine: memoryview, root: int) -> None:
    """Each rank sends its part straight to the root."""
    if group.rank != root:
        group.finish([group.send(mine, root)])
        return
    receives = [group.receive(part, rank) for rank, part in enumerate(parts) if rank != root]
    parts[root][:] = mine
    group.finish(receives)


def allgather(group: Exchange, parts: Sequence[memoryview]) -> None:
    """A ring: p - 1 steps, n in all. Each rank begins with its own part in place."""
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for step in range(group.size - 1):
        group.swap(parts[(group.rank - step) % group.size], right, parts[(left - step) % group.size], left)


def alltoall(group: Exchange, outputs: Sequence[memoryview], inputs: Sequence[memoryview]) -> None:
    """Each part goes straight to its rank, and each rank begins with another: n."""
    others = [(group.rank + distance) % group.size for distance in range(1, group.size)]
    pending = [group.receive(outputs[rank], rank) for rank in others] + [group.send(inputs[rank], rank) for rank in others]
    outputs[group.rank][:] = inputs[group.rank]
    group.finish(pending)


def reduce_scatter(group: Exchange, parts: Sequence[memoryview], reduction: Reduction) -> None:
    """A ring: p - 1 steps, n in all. Each rank ends with its own part reduced, and the others spoilt."""
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    longest = max(map(len, parts))
    size = min(_SEGMENT_BYTES, longest)
    scratch = _native.allocate(min(_SEGMENTS_IN_FLIGHT * size, longest + size))

    def segments(part: memoryview) -> list[memoryview]:
        # An empty one is sent too, so that ranks whose tensors differ find that out.
        return [part[start : start + size] for start in range(0, len(part), size or 1)] or [part]

    def post(incoming: list[memoryview], index: int) -> tuple[Pending, memoryview]:
        start = index % _SEGMENTS_IN_FLIGHT * size
        slot = scratch[start : start + len(incoming[index])]
        return group.receive(slot, left), slot

    for step in range(group.size - 1):
        incoming = segments(parts[(left - step - 1) % group.size])
        posted = [post(incoming, index) for index in range(min(len(incoming), _SEGMENTS_IN_FLIGHT))]
        sends = [group.send(segment, right) for segment in segments(parts[(left - step) % group.size])]
        for index, segment in enumerate(incoming):
            receive, slot = posted[index]
            group.finish((receive,))
            reduction.combine(segment, slot)
            if len(posted) < len(incoming):
                posted.append(post(incoming, len(posted)))
        group.finish(sends)


def allreduce(group: Exchange, data: memoryview, reduction: Reduction) -> None:
    """If it is short, recursive doubling: log p steps of n. Otherwise two rings: 2n. All ranks get the same bits."""
    if len(data) >= _SHORT_BYTES:
        parts = split(data, group.size, reduction.item_bytes)
        reduce_scatter(group, parts, reduction)
        allgather(group, parts)
        return
    # The ranks past a power of two are each represented by one below it.
    power = 1 << (group.size.bit_length() - 1)
    if group.rank >= power:
        group.finish([group.send(data, group.rank - power)])
        group.finish([group.receive(data, group.rank - power)])
        return
    theirs, represented = _native.allocate(len(data)), group.rank + power
    if represented < group.size:
        group.finish([group.receive(theirs, represented)])
        reduction.combine(data, theirs)
    for bit in range(power.bit_length() - 1):
        partner = group.rank ^ 1 << bit
        group.swap(data, partner, theirs, partner)
        # Both in one order, because the minimum of two zeros or the sum of two NaNs depends on it.
        if group.rank < partner:
            reduction.combine(data, theirs)
        else:
            reduction.combine(theirs, data)
            data[:] = theirs
    if represented < group.size:
        group.finish([group.send(data, represented)])


def reduce(group: Exchange, data: memoryview, root: int, reduction: Reduction) -> None:
    """If it is short, a binomial tree: log p steps of n. Otherwise a ring and a gather: 2n. It spoils the others' data."""
    if len(data) >= _SHORT_BYTES:
        parts = split(data, group.size, reduction.item_bytes)
        reduce_scatter(group, parts, reduction)
        gather(group, parts, parts[group.rank], root)
        return
    parent, children = _binomial_tree(group, root)
    theirs = _native.allocate(len(data))
    for child in reversed(children):
        group.finish([group.receive(theirs, child)])
        reduction.combine(data, theirs)
    if parent is not None:
        group.finish([group.send(data, parent)])
