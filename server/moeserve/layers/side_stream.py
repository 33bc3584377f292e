"""Runs a piece of a layer on a second CUDA stream."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_second_stream = cache(torch.cuda.Stream)


def on_side_stream(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Start `work` after all that has been launched. Returns a function that joins it and gives its output.

    The output must be used up before the next call, whose work may take its memory.
    """
    main, second = torch.cuda.current_stream(device), _second_stream(device)
    second.wait_stream(main)
    with torch.cuda.stream(second):
        output = work()

    def join(work: object = work) -> Tensor:  # holding `work` keeps its inputs alive
        main.wait_stream(second)
        return output

    return join
