"""A model check of the flags in ops/peer: every order of three ranks' steps, and of their stores' arrival.

It follows one slot, since slots share nothing. A rank is one thread, whose stores land in any order until a
release. The model does not reorder loads.
"""

from itertools import product

import pytest

RANKS = range(3)


def all_reduce(rank, shots, buffers=2):
    """`shots` has each exchange's kind. Rank 0 sums the row in two shots."""
    for epoch, count in enumerate(shots, 1):
        half, others = epoch % buffers, [peer for peer in RANKS if peer != rank]
        takes = others if count == 1 or rank == 0 else [0]
        receives = [("receive", (rank, half, peer), (rank, half, peer), epoch) for peer in takes]
        sends = [("send", (peer, half, rank), (peer, half, rank), epoch) for peer in takes]
        yield from receives + sends if (count, rank) == (2, 0) else sends + receives


def all_to_all(rank, routes, buffers=2):
    """Each route has the (sender, receiver) pairs between which the token travels. Others get a bare flag."""
    others = [peer for peer in RANKS if peer != rank]
    for epoch, route in enumerate(routes, 1):
        for kind, pairs in ("send", product([rank], others)), ("receive", product(others, [rank])):
            for sender, to in pairs:
                payload = (to, "packet", sender) if (sender, to) in route else None
                yield kind, payload, (to, epoch % buffers, sender), epoch
        for kind, end in ("send", 1), ("receive", 0):
            for home, expert in (pair for pair in route if pair[end] == rank):
                yield kind, (home, "reply", expert), (home, "reply", expert), epoch


def faults(program, *arguments, fenced=True, **options):
    """What can go wrong, over every reachable state."""
    programs = [[], [], []]
    for rank in RANKS:
        for kind, payload, flag, epoch in program(rank, *arguments, **options):
            data, flag = payload and ("data", *payload), ("flag", *flag)
            steps = (
                [("store", data), ("release", flag)] if kind == "send" else [("await", flag), ("read", data)]
            )
            programs[rank] += [(action, place, epoch) for action, place in steps if place]
    start = (0, 0, 0), frozenset(), frozenset()  # each rank's step, memory, and the stores under way
    seen, unvisited, found = {start}, [start], set()
    while unvisited and not found:
        steps, memory, flying = unvisited.pop()
        following = [
            (steps, frozenset(pair for pair in memory if pair[0] != store[1]) | {store[1:]}, flying - {store})
            for store in flying
            if not any(other[1] == store[1] and other[2] < store[2] for other in flying)
        ]
        running = [rank for rank in RANKS if steps[rank] < len(programs[rank])]
        for rank in running:
            action, place, epoch = programs[rank][steps[rank]]
            onward = tuple(step + (rank == other) for other, step in enumerate(steps))
            if action == "read" and (place, epoch) not in memory:
                found.add("wrong data")
            elif action == "read" or (action == "await" and (place, epoch) in memory):
                following.append((onward, memory, flying))
            elif action == "store" or (
                action == "release" and not (fenced and any(s[0] == rank for s in flying))
            ):
                following.append((onward, memory, flying | {(rank, place, epoch)}))
        if running and not following and not found:
            found.add("deadlock")
        unvisited += set(following) - seen
        seen.update(following)
    return found


ONE_WAY, BUSY, IDLE = [(0, 1)], [(0, 1), (0, 2), (1, 0), (2, 1)], []


@pytest.mark.parametrize("shots", [(1, 1, 1), (2, 2, 2), (1, 2, 1), (2, 1, 2), (1, 1, 2, 2, 1)])
def test_all_reduce_is_safe_in_every_order(shots):
    assert faults(all_reduce, shots) == set()


@pytest.mark.parametrize(
    "routes", [(BUSY, BUSY), (IDLE, IDLE, IDLE), (ONE_WAY, IDLE, BUSY), (BUSY, ONE_WAY, ONE_WAY)]
)
def test_dispatch_and_combine_are_safe_in_every_order(routes):
    assert faults(all_to_all, routes) == set()


def test_planted_faults_are_found():
    assert faults(all_reduce, (1,), fenced=False) == {"wrong data"}
    assert faults(all_to_all, [ONE_WAY], fenced=False) == {"wrong data"}
    assert faults(all_reduce, (1, 1), buffers=1)
    assert faults(all_to_all, [IDLE, IDLE], buffers=1) == {"deadlock"}
