"""Runs a piece of a layer on another CUDA stream."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")


@cache
def _stream(device: torch.device, name: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_beside(
    work: Callable[[], T], device: torch.device, stream: str = "side"
) -> tuple[T, Callable[[], T]]:
    """Start `work` after all that has been launched. Returns its output, and a function that joins it.

    Until the join, only later work on the same stream may use the output. It must be used up before the next
    call, whose work may take its memory.
    """
    main, second = torch.cuda.current_stream(device), _stream(device, stream)
    second.wait_stream(main)
    with torch.cuda.stream(second):
        output = work()

    def join(work: object = work) -> T:  # holding `work` keeps its inputs alive
        main.wait_stream(second)
        return output

    return output, join


def defer_beside(work: Callable[[], T], device: torch.device, stream: str = "side") -> Callable[[], T]:
    """As `on_side_stream`, for graphs. The join launches `work`, which waits only for what precedes this.

    A graph whose side branch is captured after the main one loses less time at the join. Join before the next
    call, whose work could otherwise take the memory of an output that is still being read.
    """
    main, second = torch.cuda.current_stream(device), _stream(device, stream)
    began = main.record_event()

    def join() -> T:
        second.wait_event(began)
        with torch.cuda.stream(second):
            output = work()
        main.wait_stream(second)
        return output

    return join


def on_side_stream(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """As `start_beside`, for an output that is needed only after the join."""
    return start_beside(work, device)[1]
