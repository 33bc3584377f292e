"""Message content, which every protocol sends as a string or as a list of parts."""

from collections.abc import Sequence

from msgspec import Struct

from moeserve.frontend.errors import InvalidRequest

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


def join_text(content: str | Sequence[ContentPart | str] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part if isinstance(part, str) else _text_of(part, field) for part in content)


def _text_of(part: ContentPart, field: str) -> str:
    if part.type not in _TEXT_TYPES:
        raise InvalidRequest(
            f"{field} has a part of type `{part.type[:50]}`, but only text is served.", field
        )
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise InvalidRequest(f"{field} has a `{part.type}` part without its text.", field)
    return text
