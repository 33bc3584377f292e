"""The byte layouts of latent caches. One descriptor drives the writer, the reader and the reference.

A cache is uint8 [pages, page bytes]. A row is a body, scaled by group, and then an unscaled tail.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.formats.activations import FP8, FP8_MAX
from moeserve_kernels.formats.weights import E2M1_VALUES

Element = Literal["float32", "float16", "bfloat16", "e4m3", "e2m1", "ue8m0"]

BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "e4m3": 8, "ue8m0": 8, "e2m1": 4}
E2M1_MAX = 6.0
SMALLEST_PEAK = 1e-4  # of a group of E4M3 values
SMALLEST_E4M3 = 2.0**-9

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "e4m3": FP8}


@dataclass(frozen=True)
class CacheFormat:
    name: str
    body: int  # channels
    body_type: Element
    tail: int = 0
    tail_type: Element = "bfloat16"
    group: int = 0  # channels of the body under one scale; 0 for no scales
    scale_type: Element = "float32"
    # Between the body and the tail, after both, or in rows of their own after a page's last record.
    scales_at: Literal["middle", "end", "footer"] = "end"
    scale_padding: int = 0  # bytes
    scale_lanes: int = 1  # scale g is the (g // lanes)th of lane g % lanes

    @property
    def channels(self) -> int:
        return self.body + self.tail

    @property
    def groups(self) -> int:
        return -(-self.body // self.group) if self.group else 0

    @property
    def body_bytes(self) -> int:
        return self.body * BITS[self.body_type] // 8

    @property
    def tail_bytes(self) -> int:
        return self.tail * BITS[self.tail_type] // 8

    @property
    def scale_bytes(self) -> int:
        return self.groups * BITS[self.scale_type] // 8 + self.scale_padding

    @property
    def row_bytes(self) -> int:
        return self.body_bytes + self.tail_bytes + self.scale_bytes

    @property
    def record_bytes(self) -> int:
        """From one row's body to the next one's."""
        return self.row_bytes - self.scale_bytes * (self.scales_at == "footer")

    @property
    def tail_offset(self) -> int:
        return self.body_bytes + self.scale_bytes * (self.scales_at == "middle")

    def scale_place(self, page_rows: int) -> tuple[int, int]:
        """Where a page's first scales are, and how far it is to the next row's."""
        if self.scales_at == "footer":
            return page_rows * self.record_bytes, self.scale_bytes
        return self.body_bytes + self.tail_bytes * (self.scales_at == "end"), self.record_bytes

    def page_bytes(self, page_rows: int) -> int:
        """A page with a footer is padded to whole records."""
        return -(-page_rows * self.row_bytes // self.record_bytes) * self.record_bytes

    def cuda_constants(self, prefix: str) -> dict[str, int]:
        """For `ROW_FORMAT(prefix)` in latent_cache.cuh."""
        code = ("bfloat16", "e4m3", "e2m1", "float32", "ue8m0").index
        fields = {
            "BODY": self.body,
            "BODY_TYPE": code(self.body_type),
            "TAIL_TYPE": code(self.tail_type),
            "TAIL_OFFSET": self.tail_offset,
            "GROUP": self.group,
            "SCALE_TYPE": code(self.scale_type),
            "SCALE_LANES": self.scale_lanes,
            "RECORD_BYTES": self.record_bytes,
        }
        return {f"{prefix}_{name}": value for name, value in fields.items()}

    def resized(self, channels: int, tail: int) -> "CacheFormat":
        """The same layout for a model of other widths. A format without a tail stays without."""
        tail = tail if self.tail else 0
        return replace(self, body=channels - tail, tail=tail, group=min(self.group, channels - tail))


def plain_format(dtype: torch.dtype, body: int, tail: int = 0) -> CacheFormat:
    element = next(name for name, known in _DTYPES.items() if known == dtype)
    return CacheFormat(element, body, element, tail, element)  # type: ignore[arg-type]


FORMATS = {
    format.name: format
    for format in (
        CacheFormat("bf16", 512, "bfloat16", 64),
        CacheFormat("bf16-512", 512, "bfloat16"),
        CacheFormat("fp8", 512, "e4m3", 64, "e4m3"),
        CacheFormat("v3.2", 512, "e4m3", 64, group=128, scales_at="middle"),
        CacheFormat("v3.2-no-rope", 512, "e4m3", group=128),
        CacheFormat("v3.2-nvfp4", 512, "e2m1", 64, "e4m3", group=16, scale_type="e4m3", scale_lanes=4),
        CacheFormat("v4", 448, "e4m3", 64, group=64, scale_type="ue8m0", scales_at="footer", scale_padding=1),
        CacheFormat("v4.1", 512, "e4m3", group=32, scale_type="ue8m0"),
        CacheFormat("v4.1-footer", 512, "e4m3", group=32, scale_type="ue8m0", scales_at="footer"),
        CacheFormat("v4.1-fp4", 512, "e2m1", group=16, scale_type="e4m3"),
        CacheFormat("v4.1-fp4-footer", 512, "e2m1", group=16, scale_type="e4m3", scales_at="footer"),
        CacheFormat("index-fp8", 128, "e4m3", group=128, scales_at="footer"),
    )
}


@dataclass(frozen=True)
class LatentCache:
    """Pages of rows. Row r is number r % page_rows of page r // page_rows."""

    pages: Tensor  # [pages, format.page_bytes(page_rows)] uint8
    format: CacheFormat
    page_rows: int

    @classmethod
    def poisoned(cls, pages: int, format: CacheFormat, page_rows: int, device: torch.device) -> "LatentCache":
        """A cache whose every row reads as NaN until it is written."""
        shape = (pages, format.page_bytes(page_rows))
        return cls(torch.full(shape, 255, dtype=torch.uint8, device=device), format, page_rows)

    def write(self, rows: Tensor, x: Tensor) -> None:
        """The reference writer: store [n, channels] at the n `rows`, but for those that are negative."""
        format, wanted = self.format, rows >= 0
        body, tail = x[wanted].float().split((format.body, format.tail), dim=1)
        at = rows[wanted] // self.page_rows, rows[wanted] % self.page_rows
        bodies, tails, scale_rows = self._fields()
        if format.group:
            stored = _encode(_scales(body, format), format.scale_type)
            body = body / _spread(_decode(stored, format.scale_type), format)
            dealt = stored.unflatten(1, (-1, format.scale_lanes)).transpose(1, 2).flatten(1)
            scale_rows[at] = pad(dealt, (0, format.scale_padding))
        bodies[at] = _encode(body, format.body_type)
        if format.tail:
            tails[at] = _encode(tail, format.tail_type)

    def read(self, rows: Tensor) -> Tensor:
        """The reference reader: float32 [*rows.shape, channels], with zeros for negative rows."""
        format, flat = self.format, rows.flatten().clamp(min=0)
        at = flat // self.page_rows, flat % self.page_rows
        bodies, tails, scale_rows = self._fields()
        x = _decode(bodies[at], format.body_type)
        if format.group:
            dealt = scale_rows[at][:, : format.scale_bytes - format.scale_padding]
            stored = dealt.unflatten(1, (format.scale_lanes, -1)).transpose(1, 2).flatten(1)
            x = x * _spread(_decode(stored, format.scale_type), format)
        if format.tail:
            x = torch.cat((x, _decode(tails[at], format.tail_type)), dim=1)
        return torch.where(rows[..., None] >= 0, x.view(*rows.shape, format.channels), 0)

    def _fields(self) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the bodies, the tails and the scales, each [pages, page_rows, bytes]."""
        format, pages = self.format, self.pages

        def field(offset: int, stride: int, size: int) -> Tensor:
            shape, strides = (len(pages), self.page_rows, size), (pages.stride(0), stride, 1)
            return pages.as_strided(shape, strides, int(pages.storage_offset()) + offset)

        return (
            field(0, format.record_bytes, format.body_bytes),
            field(format.tail_offset, format.record_bytes, format.tail_bytes),
            field(*format.scale_place(self.page_rows), format.scale_bytes),
        )


def _scales(body: Tensor, format: CacheFormat) -> Tensor:
    peaks = pad(body.abs(), (0, -format.body % format.group)).unflatten(1, (-1, format.group)).amax(dim=2)
    if format.body_type == "e2m1":
        return (peaks * (1 / E2M1_MAX)).clamp(min=SMALLEST_E4M3)
    return peaks.clamp(min=SMALLEST_PEAK) * (1 / FP8_MAX)


def _spread(scales: Tensor, format: CacheFormat) -> Tensor:
    return scales.repeat_interleave(format.group, dim=1)[:, : format.body]


def _encode(x: Tensor, element: Element) -> Tensor:
    """Float32 [n, values] as bytes. UE8M0 rounds up, and the rest to the nearest."""
    if element == "ue8m0":
        return ((x.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    if element == "e2m1":
        size = x.abs()  # a tie goes to the even code
        steps = (size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5)
        codes = (torch.stack(steps).sum(dim=0) + 8 * (x < 0)).to(torch.uint8)
        return codes[:, 0::2] | codes[:, 1::2] << 4
    if element == "e4m3":
        x = x.clamp(-FP8_MAX, FP8_MAX)
    return x.to(_DTYPES[element]).flatten().view(torch.uint8).view(len(x), x.shape[1] * BITS[element] // 8)


def _decode(stored: Tensor, element: Element) -> Tensor:
    if element == "ue8m0":
        return (stored.int() << 23).view(torch.float32)
    if element == "e2m1":
        codes = torch.stack((stored & 15, stored >> 4), dim=2).flatten(1).int()
        return torch.tensor(E2M1_VALUES, device=stored.device)[codes]
    return stored.contiguous().view(_DTYPES[element]).float()
