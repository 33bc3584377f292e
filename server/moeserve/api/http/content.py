"""Message content, which every protocol sends as a string or as a list of parts."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from moeserve.frontend.chat.conversation import ImageSource, Message, Role
from moeserve.frontend.errors import InvalidRequest

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_MEDIA_TYPES = {
    **dict.fromkeys(_IMAGE_TYPES, "An image"),
    **dict.fromkeys(("input_audio", "audio_url"), "A recording"),
    **dict.fromkeys(("input_video_reference", "input_video", "video", "video_url"), "A video"),
    **dict.fromkeys(("file", "input_file", "document"), "A file"),
}
_PACKED = "moeserve:"


class Media(NamedTuple):
    """A part that is not text. As a string, it is the note for a model that cannot read it."""

    type: str
    url: str | None = None
    may_shrink: bool = True
    low_detail: bool = False

    @property
    def is_image(self) -> bool:
        return self.type in _IMAGE_TYPES

    def __str__(self) -> str:
        reason = "reads only text" if self.is_image else "cannot read it"
        return f"[{_MEDIA_TYPES[self.type]} was left out here, because this model {reason}.]"


Part = str | Media


class ImageUrl(Struct, omit_defaults=True):
    url: str | None = None
    detail: str | None = None


class ContentPart(Struct, omit_defaults=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: str | None = None  # where Responses has it

    def read(self, field: str) -> Part:
        if self.type in _MEDIA_TYPES:
            image = self.image_url
            image = image if isinstance(image, ImageUrl) else ImageUrl(image)
            return Media(self.type, image.url, low_detail=(image.detail or self.detail) == "low")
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
    """A conversation's messages, with a note in place of each part that is not text.

    Clients resend their history, so refusing one there would end the conversation for good. Only one in the
    user's newest message is refused: they can leave it out, and would otherwise think that it was seen.
    Images go along beside their notes, for the frontend to use if the model can see.
    """

    def __init__(self, field: str) -> None:
        self.messages: list[Message] = []
        self._field = field
        self._after_tool = False  # clients pass on a tool's image in a user message, too
        self._newest: int | None = None  # the user's message that awaits its answer
        self._refused: Media | None = None

    def add(self, role: Role, parts: Sequence[Part], **fields: Any) -> None:
        several = tuple(map(str, parts)) if len(parts) > 1 else ()
        media = {index: part for index, part in enumerate(parts) if isinstance(part, Media)}
        images = tuple(
            ImageSource(index, part.url, part.type, self._field, False, part.may_shrink, part.low_detail)
            for index, part in media.items()
            if part.is_image
        )
        self.messages.append(Message(role, join_parts(parts), parts=several, images=images, **fields))
        if role in ("assistant", "tool"):
            self._after_tool, self._newest, self._refused = role == "tool", None, None
        elif role == "user" and not self._after_tool:
            self._newest = len(self.messages) - 1
            self._refused = next((part for part in media.values() if not part.is_image), None)

    def finish(self) -> list[Message]:
        if media := self._refused:
            raise unsupported_type(self._field, "a part", media.type)
        if self._newest is not None and (newest := self.messages[self._newest]).images:
            images = tuple(replace(image, required=True) for image in newest.images)
            self.messages[self._newest] = replace(newest, images=images)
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
