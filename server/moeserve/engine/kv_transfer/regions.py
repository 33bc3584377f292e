"""Which bytes of a prefill worker's ranks hold each part of this rank's cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from moeserve.engine.runner.state import Pools, Stack
from moeserve.layers.caches import PagedPool


class Region(Struct, array_like=True):
    """One piece of every page, or of every snapshot: a whole pool's, or one KV head's keys or values."""

    name: str
    form: str  # its type and shape
    paged: bool
    address: int  # in entry 0
    stride: int
    size: int


class RegionPair(NamedTuple):
    ours: Region
    theirs: Region
    size: int  # it may run on into the regions that follow


class Mismatch(Exception):
    pass


def regions_of(pools: Pools) -> list[Region]:
    return [region for stack in (*pools.pages, *pools.snapshots) for region in _regions(stack)]


def _regions(stack: Stack) -> Iterator[Region]:
    stride = stack.rows.shape[1]
    for pool, entries in stack.by_pool():
        address, paged = entries.data_ptr(), isinstance(pool, PagedPool)
        names, shape = [pool.name], pool.shape
        if isinstance(pool, PagedPool) and pool.kv_heads:
            names = [f"{pool.name}[{half}, {head}]" for half in range(shape[0]) for head in pool.kv_heads]
            shape = shape[2:]
        size, form = stride // len(names), f"{str(pool.dtype).removeprefix('torch.')} {list(shape)}"
        for index, name in enumerate(names):
            yield Region(name, form, paged, address + index * size, stride, size)


def match(
    own: Sequence[Region], ranks: Sequence[Sequence[Region]], nearest: int
) -> dict[int, list[RegionPair]]:
    """What to read from each remote rank. Replicated parts come from `nearest`, to spread the traffic."""
    holders: defaultdict[str, dict[int, Region]] = defaultdict(dict)
    for rank, regions in enumerate(ranks):
        for region in regions:
            holders[region.name][rank] = region
    spans: defaultdict[int, list[RegionPair]] = defaultdict(list)
    for ours in own:
        if not (found := holders[ours.name]):
            raise Mismatch(f"it has no cache {ours.name}")
        rank = min(found, key=lambda holder: abs(holder - nearest))
        theirs, last = found[rank], spans[rank][-1] if spans[rank] else None
        if theirs.form != ours.form:
            raise Mismatch(
                f"the cache {ours.name} is {theirs.form} there and {ours.form} here: give both workers the "
                "same --tensor-parallel-size, --kv-cache-dtype and --dtype"
            )
        if last and _continues(last.ours, last.size, ours) and _continues(last.theirs, last.size, theirs):
            spans[rank][-1] = last._replace(size=last.size + ours.size)
        else:
            spans[rank].append(RegionPair(ours, theirs, ours.size))
    return spans


def _continues(first: Region, size: int, following: Region) -> bool:
    return first.address + size == following.address and size + following.size <= first.stride
