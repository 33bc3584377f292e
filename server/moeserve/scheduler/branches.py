"""Where a prompt's recurrent state or window is saved, so that later prompts can start from it.

Each snapshot takes as much memory as a slot, and a chunk saves at most one, so they are few. All positions
here are counted in whole pages.
"""

from bisect import bisect_left
from collections.abc import Iterable


def snapshot_edges(cached: int, whole: int, branches: Iterable[int]) -> list[int]:
    """The fewest page edges that put a snapshot within two pages of each branch and of the prompt's end.

    The last is a page before the prompt's last edge: a next turn drops the closing tokens of this one, such
    as `<think>`, and an edge among them would serve nobody.
    """
    last = whole - 1 if whole > 1 else whole
    edges = [cached]
    for branch in sorted(branches):
        if edges[-1] + 1 < branch < last:
            edges.append(branch)
    return [*edges[1:], last] if last > cached else []


def shared_pages(keys: list[bytes], others: list[bytes]) -> int:
    """Keys are chained, so two prompts agree up to some page and never after it."""
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda page: keys[page] != others[page])
