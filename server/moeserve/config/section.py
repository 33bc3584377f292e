"""What a section of the settings is made of."""

from typing import Annotated, Any

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1)]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A group of flags."""


def flag(description: str, *aliases: str, **bounds: Any) -> msgspec.Meta:
    """Annotate a field with its help text, other spellings, and msgspec's bounds (`ge`, `le`…)."""
    return msgspec.Meta(description=description, extra={"aliases": aliases}, **bounds)
