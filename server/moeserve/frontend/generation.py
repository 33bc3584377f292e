"""One open request: its sequences in the engine, and their updates until the caller reads them."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import msgspec

from moeserve.config.api import Limits
from moeserve.frontend.engine_client import EngineClient
from moeserve.frontend.errors import GenerationFailed, InvalidRequest, Overloaded, RequestError
from moeserve.frontend.events import Timings, Update, Usage
from moeserve.frontend.handover import Handover, write_ticket
from moeserve.frontend.input.admission import BodyCharge, QueueLimits
from moeserve.frontend.input.preparation import PreparedPrompt
from moeserve.frontend.output.output_processor import OutputProcessor
from moeserve.frontend.request import GenerationRequest
from moeserve.frontend.telemetry.metrics import Metrics
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import SequenceOutput, Started

logger = logging.getLogger(__name__)

_BYTES_PER_ITEM = 256  # about what a token's update, or one logprob, takes in memory


@dataclass(frozen=True)
class Shared:
    """What all the generations of a process use."""

    engine: EngineClient
    admission: QueueLimits
    metrics: Metrics
    limits: Limits
    on_close: Callable[["Generation"], None]


@dataclass(slots=True, eq=False)
class _Sequence:
    choice: OutputProcessor
    id: int | None = None
    started: Started | None = None
    first_output_at: float = 0.0
    last_output_at: float = 0.0


class Generation:
    """Outputs are worked on as they come, so a stop string ends a sequence however slow its reader is.

    It holds its places in the queue from the moment it is made. Close it, and they are all given back.
    """

    def __init__(self, request: GenerationRequest, shared: Shared) -> None:
        shared.admission.sequences.take(request.choices)
        self.request = request
        self.choices = request.choices
        self.usage = Usage()
        self.timings = Timings()
        self.arrived_at = time.monotonic()
        self.finish_reasons: list[str] = []
        self.error: RequestError | None = None
        self.kv_transfer_params: dict[str, Any] | None = None  # for a decode worker
        self.pixels = BodyCharge(shared.admission.image_bytes)  # a rank keeps them, in case it preempts
        self._shared = shared
        self._unstarted = self.choices
        self._running: set[_Sequence] = set()
        self._longest_reply = 0
        self._unread: list[Update] = []
        self._unread_bytes = 0
        self._held_bytes = 0  # unread or collected
        self._collecting = False
        self._bytes_per_token = _BYTES_PER_ITEM * (1 if request.logprobs is None else 2 + request.logprobs)
        self._reader: asyncio.Future[None] | None = None
        self._closed = False

    def start(
        self, prompts: list[PreparedPrompt], seeds: list[int], tokenizer: Tokenizer, handover: Handover
    ) -> None:
        """Submit a sequence for each prompt and seed. A handover covers the first prompt."""
        if self.error:
            raise self.error
        request, engine = self.request, self._shared.engine
        self.kv_transfer_params = write_ticket(None) if handover.lends else None
        pairs = [(prompt, seed) for prompt in prompts for seed in seeds]
        sequences = [
            _Sequence(OutputProcessor(i, request, prompt, tokenizer)) for i, (prompt, _) in enumerate(pairs)
        ]
        self.usage.prompt_tokens = sum(len(prompt.token_ids) for prompt in prompts)
        self._shared.admission.prompt_tokens.take(self.usage.prompt_tokens * request.n)
        self._unstarted, self._running = 0, set(sequences)
        for sequence, (prompt, seed) in zip(sequences, pairs, strict=True):
            sequence.id = engine.submit(
                prompt.token_ids,
                msgspec.structs.replace(prompt.params, seed=seed),
                partial(self._on_output, sequence),
                priority=request.priority,
                cache_salt=request.cache_salt,
                shared_prefix=prompt.shared_prefix,
                lends=handover.lends and sequence is sequences[0],
                ticket=handover.ticket if prompt is prompts[0] else None,
                images=prompt.images,
            )
        for prompt in prompts:
            prompt.images = []  # the reply has no use for their pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Update]:
        """All the updates since the last read."""
        while not self._unread:
            if self.error:
                raise self.error
            if not self._running:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            try:
                await self._reader
            finally:
                self._reader = None
        updates, self._unread, self._unread_bytes = self._unread, [], 0
        if not self._collecting:
            self._hold(0)
        return updates

    async def collect(self) -> list[Update]:
        """Each choice's whole reply, in order."""
        whole: dict[int, Update] = {}
        limit, self._collecting = self._shared.limits.max_reply_bytes, True
        async for updates in self:
            for update in updates:
                if whole.setdefault(update.index, update) is not update:
                    whole[update.index].extend(update)
            if self.usage.completion_tokens * self._bytes_per_token > limit:
                message = (
                    f"The reply has outgrown {limit:,} bytes (--max-reply-bytes): stream it, or ask for less."
                )
                self.fail(InvalidRequest(message, "max_tokens"))
        return [whole[index] for index in sorted(whole)]

    def fail(self, error: RequestError) -> None:
        """End what still runs. The reader gets the error after the updates that came before it."""
        if self._running or self._unstarted:
            self.error = error
            self._end_all("error")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._unread = []
        self._hold(0)
        self._end_all("abort")
        self.pixels.close()
        if self._longest_reply:
            self._shared.metrics.longest_reply.observe(self._longest_reply)
        self._shared.on_close(self)

    def _on_output(self, sequence: _Sequence, output: SequenceOutput) -> None:
        if output.finish_reason == "invalid":
            return self.fail(InvalidRequest(output.error or "The grammar cannot be followed."))
        if output.finish_reason in ("error", "abort"):
            return self.fail(GenerationFailed(output.error or "The engine gave up this request."))
        if self._reader is None and self._unread_bytes > self._shared.limits.max_unread_bytes:
            self._unread = []
            return self.fail(Overloaded("The stream was not read fast enough (--max-unread-bytes)."))
        choice = sequence.choice
        reasoning_before = choice.reasoning_tokens
        try:
            update = choice.advance(output)
        except Exception:
            logger.exception(
                "An output could not be turned into text.", extra={"request_id": self.request.request_id}
            )
            return self.fail(GenerationFailed("The model's output could not be turned into text."))
        self.usage.reasoning_tokens += choice.reasoning_tokens - reasoning_before
        self._account(sequence, output.started, len(update.token_ids))
        if not self._hold(self._held_bytes + self._size(output)):
            self._unread = []
            return self.fail(Overloaded("Open replies hold too much memory (--max-total-reply-bytes)."))
        self._unread.append(update)
        if update.finish:
            if output.finish_reason is None:
                self._shared.engine.abort([output.sequence_id])
            self._end(sequence, "length" if update.finish.reason == "length" else "stop")
        return self._wake_reader()

    def _size(self, output: SequenceOutput) -> int:
        scored = len(output.started.prompt_logprobs or ()) if output.started else 0
        prompt_items = scored * (1 + (self.request.prompt_logprobs or 0))
        return len(output.token_ids) * self._bytes_per_token + prompt_items * _BYTES_PER_ITEM

    def _hold(self, size: int) -> bool:
        before, self._held_bytes = self._held_bytes, size
        return self._shared.admission.reply_memory.resize(before, size)

    def _account(self, sequence: _Sequence, started: Started | None, tokens: int) -> None:
        now, metrics = time.monotonic(), self._shared.metrics
        if started:
            self._account_start(sequence, started, now)
        else:
            metrics.inter_token.observe(now - sequence.last_output_at)
        sequence.last_output_at = now
        metrics.generation_tokens.add(tokens)
        self.usage.completion_tokens += tokens
        self._unread_bytes += tokens * self._bytes_per_token

    def _account_start(self, sequence: _Sequence, started: Started, now: float) -> None:
        sequence.started = Started(started.cached_tokens, started.queue_seconds, started.prefill_seconds)
        sequence.first_output_at = now
        if started.ticket:
            self.kv_transfer_params = write_ticket(started.ticket)
        prompt_tokens = len(sequence.choice.prompt.token_ids)
        self._shared.admission.prompt_tokens.give_back(prompt_tokens)
        self._shared.metrics.record_start(started, prompt_tokens, now - self.arrived_at)
        if sequence.choice.index % self.request.n == 0:
            self.usage.cached_tokens += started.cached_tokens
        if not self.timings.first_token:
            self.timings.queue, self.timings.first_token = started.queue_seconds, now - self.arrived_at

    def _end(self, sequence: _Sequence, reason: str) -> None:
        admission, metrics, tokens = self._shared.admission, self._shared.metrics, sequence.choice.tokens
        self._running.remove(sequence)
        self.finish_reasons.append(reason)
        self.timings.total = time.monotonic() - self.arrived_at
        self._longest_reply = max(self._longest_reply, tokens)
        admission.sequences.give_back(1)
        metrics.finished[reason].add()
        if sequence.started is None:
            admission.prompt_tokens.give_back(len(sequence.choice.prompt.token_ids))
        elif reason in ("stop", "length"):
            decode_seconds = sequence.last_output_at - sequence.first_output_at
            metrics.record_finish(sequence.started, tokens, decode_seconds, self.timings.total)

    def _end_all(self, reason: str) -> None:
        if submitted := [sequence.id for sequence in self._running if sequence.id is not None]:
            self._shared.engine.abort(submitted)
        for sequence in list(self._running):
            self._end(sequence, reason)
        self._shared.admission.sequences.give_back(self._unstarted)
        self._unstarted = 0
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
