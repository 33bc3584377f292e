"""Where blocking work runs, so that slow requests wait for each other and never for ordinary ones."""

import asyncio
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.request import GenerationRequest

Result = TypeVar("Result")

_ORDINARY_SIZE = 2**16  # characters or token ids
_INLINE_VALUES = 2**12


class Workers:
    """Tokenising takes hundreds of bytes a character, so few threads for large inputs also bound memory."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(8, "ordinary")
        self._large = ThreadPoolExecutor(4, "large")
        self._grammars = ThreadPoolExecutor(8, "grammars")

    async def run(self, inputs: Sequence[Sized | Chat], work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future((self._large if _is_large(inputs) else self._ordinary).submit(work))

    async def prepare(self, request: GenerationRequest, work: Callable[[], Result]) -> Result:
        inputs = [request.chat] if request.chat else request.prompts
        if _may_need_grammar(request) and not _is_large(inputs):
            return await asyncio.wrap_future(self._grammars.submit(work))
        if len(inputs) == 1 and isinstance(inputs[0], list) and not _is_large(inputs):
            return work()  # checking some token ids costs less than waking a thread
        return await self.run(inputs, work)

    async def write(self, values: int, work: Callable[[], Result]) -> Result:
        """Put a reply of so many tokens and logprobs into its wire form."""
        return await asyncio.wrap_future(self._large.submit(work)) if values > _INLINE_VALUES else work()

    def close(self) -> None:
        for pool in (self._ordinary, self._large, self._grammars):
            pool.shutdown(wait=False, cancel_futures=True)


def _may_need_grammar(request: GenerationRequest) -> bool:
    tools = request.chat.tools if request.chat else []
    must_call = request.chat is not None and request.chat.tool_choice not in ("auto", "none")
    return request.constraint is not None or must_call or any(tool.strict for tool in tools)


def _is_large(inputs: Sequence[Sized | Chat]) -> bool:
    return sum(map(_size, inputs)) > _ORDINARY_SIZE


def _size(item: Sized | Chat) -> int:
    return item.size() if isinstance(item, Chat) else len(item)
