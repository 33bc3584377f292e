"""Changes to a rank's prefix cache, which the API processes pass on to routers."""

from typing import Literal

from msgspec import Struct

Medium = Literal["GPU", "CPU"]


class PagesComputed(Struct, tag=True):
    """A run of pages that the device has gained."""

    hashes: list[int]
    parent: int | None
    token_ids: list[int]
    salt: str | None


class PagesSaved(Struct, tag=True):
    """Pages of the device's that the host has too now."""

    hashes: list[int]


class PagesEvicted(Struct, tag=True):
    hashes: list[int]
    medium: Medium


class PagesCleared(Struct, tag=True):
    pass


KvEvent = PagesComputed | PagesSaved | PagesEvicted | PagesCleared
