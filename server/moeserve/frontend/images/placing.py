"""Where a prompt's images go among its tokens.

Templates see a random mark in each image's place, so no text can pass for an image.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Chat, Message
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.input.encoding import Encoder
from moeserve.ipc.images import Image, ImageFormat, QwenImageFormat


class ImageFile(NamedTuple):
    """An image whose header has been read."""

    image: Image  # with neither a position nor pixels yet
    number: int  # in the request, from 1
    file: bytes
    size: tuple[int, int]  # before resizing


@dataclass
class PromptImages:
    format: ImageFormat
    field_name: str
    files: list[ImageFile]  # in the prompt's order
    _mark: str = field(default_factory=lambda: f"IMAGE{secrets.token_hex(12)}N")

    def mark(self, chat: Chat, default_variables: dict[str, Any]) -> Chat:
        """Takes the chat's images, and leaves marks."""
        variables = default_variables | chat.template_kwargs
        labels = isinstance(self.format, QwenImageFormat) and bool(variables.get("add_vision_id"))
        indices = count()
        messages = [self._marked(each, indices, labels) if each.images else each for each in chat.messages]
        return replace(chat, messages=messages)

    @property
    def tokens(self) -> int:
        return sum(file.image.tokens for file in self.files)

    def place(self, prompt: str, encoder: Encoder, add_special_tokens: bool) -> tuple[list[int], list[Image]]:
        """The rendered prompt's tokens, and its images with their positions."""
        first, *rest = re.split(rf"{self._mark}(\d+)E", prompt)
        token_ids, images, format = encoder.encode(first, add_special_tokens), [], self.format
        for index, text in zip(map(int, rest[::2]), rest[1::2], strict=True):
            token_ids += format.opening
            images.append(replace(self.files[index].image, start=len(token_ids)))
            token_ids += [format.token_id] * images[-1].tokens
            token_ids += [*format.closing, *encoder.encode(text, False)]
        if len(images) < len(self.files):
            raise InvalidRequest("This model's chat template leaves out an image.", self.field_name)
        return token_ids, images

    def expand(self, prompt: list[int]) -> tuple[list[int], list[Image]]:
        """As `place`, for token ids that hold one placeholder for each image."""
        placeholder = self.format.token_id
        if (found := prompt.count(placeholder)) != len(self.files):
            message = f"has {len(self.files)} images, but the prompt has {found} of token {placeholder}."
            raise InvalidRequest(f"{self.field_name} {message}", self.field_name)
        token_ids: list[int] = []
        images: list[Image] = []
        for token in prompt:
            if token == placeholder:
                images.append(replace(self.files[len(images)].image, start=len(token_ids)))
            token_ids += [token] * (images[-1].tokens if token == placeholder else 1)
        return token_ids, images

    def _marked(self, message: Message, indices: Iterator[int], labels: bool) -> Message:
        parts = list(message.parts or (message.content,))
        for source, index in zip(message.images, indices, strict=False):
            label = f"Picture {index + 1}: " if labels else ""
            parts[source.part] = f"{label}{self._mark}{index}E"
        places = {source.part for source in message.images}
        # Qwen's templates put nothing around an image. DeepSeek's renderer joins `parts` its own way.
        content = "".join(
            part if not index or places & {index - 1, index} else f"\n{part}"
            for index, part in enumerate(parts)
        )
        return replace(message, content=content, parts=tuple(parts), images=())
