"""Where blocking work runs, so that slow requests wait for each other and never for ordinary ones."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.input.encoding import MAX_THREAD_BYTES
from moeserve.frontend.request import GenerationRequest

Result = TypeVar("Result")

_ORDINARY_SIZE = 2**16  # characters or token ids
_LARGE_SIZE = MAX_THREAD_BYTES
_INLINE_VALUES = 2**12


class Workers:
    """Tokenising takes hundreds of bytes a character, so few threads for large inputs also bound memory."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(8, "ordinary")
        self._large = ThreadPoolExecutor(4, "large")
        self._huge = ThreadPoolExecutor(2, "huge")
        self._grammars = ThreadPoolExecutor(8, "grammars")

    async def run(self, inputs: Sequence[Sized | Chat], work: Callable[[], Result]) -> Result:
        return await run_in(self._pool_for(inputs), work)

    async def prepare(self, request: GenerationRequest, work: Callable[[], Result]) -> Result:
        inputs = [request.chat] if request.chat else request.prompts
        pool = self._pool_for(inputs)
        if pool is self._ordinary and _may_need_grammar(request):
            pool = self._grammars
        elif pool is self._ordinary and len(inputs) == 1 and isinstance(inputs[0], list):
            return work()  # checking some token ids costs less than waking a thread
        return await run_in(pool, work)

    async def write(self, values: int, work: Callable[[], Result]) -> Result:
        """Put a reply of so many tokens and logprobs into its wire form."""
        return await run_in(self._large, work) if values > _INLINE_VALUES else work()

    def close(self) -> None:
        for pool in (self._ordinary, self._large, self._huge, self._grammars):
            pool.shutdown(wait=False, cancel_futures=True)

    def _pool_for(self, inputs: Sequence[Sized | Chat]) -> ThreadPoolExecutor:
        size = sum(item.size() if isinstance(item, Chat) else len(item) for item in inputs)
        return (
            self._ordinary if size <= _ORDINARY_SIZE else self._large if size <= _LARGE_SIZE else self._huge
        )


async def run_in(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    # A cancelled job stays in the pool's queue until its turn, and must not keep its request in memory.
    held = [work]
    try:
        return await asyncio.wrap_future(pool.submit(lambda: held[0]()))
    finally:
        held.clear()


def _may_need_grammar(request: GenerationRequest) -> bool:
    tools = request.chat.tools if request.chat else []
    must_call = request.chat is not None and request.chat.tool_choice not in ("auto", "none")
    return request.constraint is not None or must_call or any(tool.strict for tool in tools)
