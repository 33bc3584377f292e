"""DeepSeek V4.1's tower, and what images change in its decoder, written plainly."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
from PIL import ImageOps
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, pad, silu, unfold

from tests.support.deepseek_v41 import Reference, rms, write_v41

IMAGE_TOKEN = 317
TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "patch_size": 14,
    "downsample_ratio": 3,
    "max_image_tokens": 30,
    "min_pixels": 5000,
}


def tower_shapes(c, hidden_size):
    width, inner = c.hidden_size, c.intermediate_size
    biased = {"vision.patch_embed.proj": [width, 3 * c.patch_size**2], "aligner.w2": [hidden_size] * 2}
    biased["aligner.w1"] = [hidden_size, width * c.downsample_ratio**2]
    plain = {"vision.norm": [width]}
    for at in (f"vision.blocks.{index}" for index in range(c.num_hidden_layers)):
        biased |= {f"{at}.attn.wqkv": [3 * width, width], f"{at}.attn.wo": [width, width]}
        plain |= {f"{at}.mlp.w1": [2 * inner, width], f"{at}.mlp.w2": [width, inner]}
        plain |= {f"{at}.norm1": [width], f"{at}.norm2": [width]}
    shapes = {f"{name}.weight": shape for name, shape in (biased | plain).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    return shapes | {f"image_{name}": [hidden_size] for name in ("start", "newline", "end")}


def random_tower(c, hidden_size, device="cpu"):
    generator, tensors = torch.Generator(device).manual_seed(2), {}
    for name, shape in tower_shapes(c, hidden_size).items():
        noise = torch.randn(shape, generator=generator, device=device)
        value = name.endswith("weight") + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        tensors[name] = value.bfloat16().float()
    return tensors


def span(c, w, pixels):
    """The embeddings of an image's tokens, from uint8 [height, width, 3]."""

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def norm(x, name):
        return (rms(x.float(), 1e-6) * w[f"{name}.weight"]).to(x.dtype)

    p, r, dim = c.patch_size, c.downsample_ratio, c.hidden_size // c.num_attention_heads
    rows, columns = pixels.shape[0] // p, pixels.shape[1] // p
    values = (pixels.permute(2, 0, 1)[None] / 127.5 - 1).to(w["image_end"].dtype)
    x = linear(unfold(values, p, stride=p)[0].T, "vision.patch_embed.proj")
    speeds = 1e4 ** (-torch.arange(dim // 4, device=x.device) / (dim // 4))
    patch = torch.arange(len(x), device=x.device)[:, None]
    angles = torch.cat((patch // columns * speeds, patch % columns * speeds), 1)
    cos, sin = angles.cos(), angles.sin()
    for at in (f"vision.blocks.{index}" for index in range(c.num_hidden_layers)):
        q, k, v = (
            linear(norm(x, f"{at}.norm1"), f"{at}.attn.wqkv").view(len(x), 3, -1, dim).permute(1, 2, 0, 3)
        )
        q, k = (
            torch.cat((a * cos - b * sin, b * cos + a * sin), 2).to(x.dtype)
            for a, b in (q.chunk(2, 2), k.chunk(2, 2))
        )
        heads = [(q[h] @ k[h].T / dim**0.5).softmax(1) @ v[h] for h in range(len(q))]
        x = x + linear(torch.cat(heads, 1), f"{at}.attn.wo")
        gate, up = linear(norm(x, f"{at}.norm2"), f"{at}.mlp.w1").chunk(2, 1)
        x = x + linear(silu(gate) * up, f"{at}.mlp.w2")
    grid = pad(norm(x, "vision.norm").T.reshape(1, -1, rows, columns), (0, -columns % r, 0, -rows % r))
    merged = linear(gelu(linear(unfold(grid, r, stride=r)[0].T, "aligner.w1")), "aligner.w2")
    lines = [token for line in merged.split(grid.shape[3] // r) for token in (*line, w["image_newline"])]
    return torch.stack([w["image_start"], *lines, w["image_end"]])


@dataclass
class SeeingV41(Reference):
    def logprobs(self, token_ids, images, pictures):
        self.seen = torch.zeros(len(token_ids), dtype=torch.bool)
        self.rows = self.tensors["embed.weight"][token_ids]
        for image, picture in zip(images, pictures, strict=True):
            padded = ImageOps.pad(picture, (image.width, image.height), color=(127, 127, 127))
            pixels = torch.from_numpy(np.array(padded))
            self.rows[image.start : image.end] = span(SimpleNamespace(**TOWER), self.tensors, pixels)
            self.seen[image.start : image.end] = True
        return super().logprobs(token_ids)

    def embed(self, token_ids):
        return self.rows

    def router_bias(self, at):
        return torch.where(self.seen[:, None], self.tensors[f"{at}.gate.bias_vl"], super().router_bias(at))

    def engram(self, streams, token_ids, layer):
        """Each stretch of text is hashed as if it began the sequence, and images get nothing."""
        added, start = torch.zeros_like(streams), 0
        for seen, count in zip(*self.seen.unique_consecutive(return_counts=True), strict=True):
            stretch, start = slice(start, start + int(count)), start + int(count)
            if not seen:
                added[stretch] = super().engram(streams[stretch], token_ids[stretch], layer)
        return added


def write_seeing_v41(folder):
    text = write_v41(folder)
    tower = random_tower(SimpleNamespace(**TOWER), text.config.hidden_size)
    stored = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(stored | tower, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"vision_config": TOWER, "image_token_id": IMAGE_TOKEN})
    )
    return SeeingV41(folder, text.config, text.tensors | tower)
