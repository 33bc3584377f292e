"""Random images for prompts, each new to every cache, and cheap enough to make between two requests."""

import base64
import io
from functools import cache

import numpy as np
from PIL import Image

from moeserve_loadtest.results.records import Message
from moeserve_loadtest.settings import Pictures

GRAIN = 4  # pixels; finer noise would compress far worse than a photograph
VARIED_STEPS = 16


class Painter:
    """Sizes and counts follow `seed` alone, as lengths do."""

    def __init__(self, pictures: Pictures, seed: int, content: np.random.Generator) -> None:
        self._pictures, self._shapes, self._content = pictures, np.random.default_rng(seed), content
        self._files = [_noise(*size) for size in pictures.sizes]
        self._shares = np.array(pictures.weights) / sum(pictures.weights)

    def parts(self) -> list[Message]:
        """One user turn's images."""
        count = self._shapes.integers(self._pictures.fewest, self._pictures.most + 1)
        chosen = self._shapes.choice(len(self._files), count, p=self._shares)
        return [{"type": "image_url", "image_url": {"url": self._url(self._files[i])}} for i in chosen]

    def _url(self, jpeg: bytes) -> str:
        """Changing a JPEG's quantisation table changes its pixels, with no need to encode it again."""
        file, table = bytearray(jpeg), jpeg.index(b"\xff\xdb") + 5
        steps = np.frombuffer(file, np.uint8, VARIED_STEPS, table)
        steps += self._content.integers(16, size=VARIED_STEPS, dtype=np.uint8)
        return f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"


@cache
def _noise(width: int, height: int) -> bytes:
    grains = np.random.default_rng(0).integers(256, size=(-(-height // GRAIN), -(-width // GRAIN), 3))
    file = io.BytesIO()
    Image.fromarray(grains.astype(np.uint8)).resize((width, height)).save(file, "JPEG")
    return file.getvalue()
