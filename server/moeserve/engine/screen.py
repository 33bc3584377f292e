"""Rejects any request that could crash the rank, before the scheduler sees it.

An API process has already checked all of this, so a failure here is a bug, or a node of another version.
"""

import logging
import math
from collections.abc import Sequence

from moeserve.ipc.images import ImageFormat
from moeserve.ipc.protocol import SequenceOutput, Submit, ToRank

logger = logging.getLogger(__name__)

_INT32 = 2**31 - 1
_LARGEST = 1e6


class Screen:
    def __init__(self, vocab_size: int, api_count: int, image_format: ImageFormat | None = None) -> None:
        self._image_format = image_format
        self._vocab_size = vocab_size
        self._api_count = api_count
        self._open: set[int] = set()

    def admits(self, message: ToRank) -> bool:
        """False if it cannot even be answered: it names no API process, or a sequence that is still open."""
        if isinstance(message, Submit):
            if not 0 <= message.api_index < self._api_count or message.sequence_id in self._open:
                logger.warning("Dropped a request that no API process of this server has sent.")
                return False
            self._open.add(message.sequence_id)
        return True

    def note_sent(self, outputs: list[SequenceOutput]) -> None:
        self._open.difference_update([output.sequence_id for output in outputs if output.finish_reason])

    def field_out_of_range(self, request: Submit) -> str | None:
        sampling, last_id = request.sampling, self._vocab_size - 1
        thinking = sampling.thinking
        penalties = (sampling.presence_penalty, sampling.frequency_penalty)
        ranges: dict[str, tuple[Sequence[float], float, float]] = {
            "prompt": (request.prompt, 0, last_id),
            "stop_token_ids": (sampling.stop_token_ids, 0, last_id),
            "logit_bias": (list(sampling.logit_bias), 0, last_id),
            "thinking": ((thinking.start_token_id, thinking.end_token_id) if thinking else (), 0, last_id),
            "logprobs": ((sampling.logprobs or 0, sampling.prompt_logprobs or 0), 0, self._vocab_size),
            "max_tokens, min_tokens or top_k": (
                (sampling.max_tokens, sampling.min_tokens, sampling.top_k),
                0,
                _INT32,
            ),
            "shared_prefix": ((request.shared_prefix,), 0, len(request.prompt)),
            "ticket": ((request.ticket.port,) if request.ticket else (), 1, 65535),
            "seed": ((sampling.seed,), 0, 2**63 - 1),
            "top_p or min_p": ((sampling.top_p, sampling.min_p), 0, 1),
            "temperature or repetition_penalty": (
                (sampling.temperature, sampling.repetition_penalty),
                0,
                _LARGEST,
            ),
            "a penalty or a bias": ((*penalties, *sampling.logit_bias.values()), -_LARGEST, _LARGEST),
        }
        for name, (values, low, high) in ranges.items():
            has_nan = values is not request.prompt and any(map(math.isnan, values))
            if has_nan or (values and not low <= min(values) <= max(values) <= high):
                return name
        return None if self._images_fit(request) else "images"

    def _images_fit(self, request: Submit) -> bool:
        format, end = self._image_format, 0
        for image in request.images:
            if not (
                format
                and min(image.width, image.height) > 0
                and image.width % format.cell == image.height % format.cell == 0
                and len(image.pixels or b"") == image.size_bytes
                and image.tokens == format.tokens(image.width, image.height) <= format.max_tokens
                and end <= image.start <= len(request.prompt) - image.tokens
            ):
                return False
            end = image.end
        return True
