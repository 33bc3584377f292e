"""Message content, which every protocol sends as a string or as a list of parts."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from moeserve.frontend.chat.conversation import Message, Role
from moeserve.frontend.errors import InvalidRequest

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image"), "An image"),
    **dict.fromkeys(("input_audio", "audio_url"), "A recording"),
    **dict.fromkeys(("input_video_reference", "video_url"), "A video"),
    **dict.fromkeys(("file", "input_file", "document"), "A file"),
}
_PACKED = "moeserve:"


class Media(NamedTuple):
    """A part that the model cannot read."""

    type: str

    def __str__(self) -> str:
        return f"[{_MEDIA_TYPES[self.type]} was left out here, because this model reads only text.]"


Part = str | Media


class ContentPart(Struct, omit_defaults=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def read(self, field: str) -> Part:
        if self.type in _MEDIA_TYPES:
            return Media(self.type)
        if self.type not in _TEXT_TYPES:
            raise unsupported_type(field, "a part", self.type)
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise InvalidRequest(f"{field} has a `{self.type}` part without its text.", field)
        return text


def read_parts(content: str | Sequence[ContentPart | str] | None, field: str) -> list[Part]:
    if content is None or isinstance(content, str):
        return [content] if content else []
    return [part if isinstance(part, str) else part.read(field) for part in content]


def join_parts(parts: Sequence[Part]) -> str:
    return "\n".join(map(str, parts))


def unsupported_type(field: str, what: str, name: str) -> InvalidRequest:
    return InvalidRequest(f"{field} has {what} of type `{name[:60]}`, which is not supported.", field)


class Transcript:
    """A conversation's messages, with a note in place of each image or file.

    Clients resend their history, so refusing one there would end the conversation for good. Only one in the
    user's newest message is refused: they can leave it out, and would otherwise think that it was seen.
    """

    def __init__(self, field: str) -> None:
        self.messages: list[Message] = []
        self._field = field
        self._after_tool = False  # clients pass on a tool's image in a user message, too
        self._unanswered: Media | None = None

    def add(self, role: Role, parts: Sequence[Part], **fields: Any) -> None:
        several = tuple(map(str, parts)) if len(parts) > 1 else ()
        self.messages.append(Message(role, join_parts(parts), parts=several, **fields))
        if role in ("assistant", "tool"):
            self._after_tool, self._unanswered = role == "tool", None
        elif role == "user" and not self._after_tool:
            self._unanswered = next((part for part in parts if isinstance(part, Media)), None)

    def finish(self) -> list[Message]:
        if media := self._unanswered:
            message = f"{self._field} has a part of type `{media.type}`, but this model reads only text."
            raise InvalidRequest(message, self._field)
        return self.messages


def pack_thought(thought: str) -> str:
    """For the opaque fields that clients send back unread. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """Nothing, if another server wrote it."""
    if not packed or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""
