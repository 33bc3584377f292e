"""Tiny checkpoints that can see, pictures to show them, and transformers as their oracle."""

import io
import json
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from safetensors.torch import save_file

from moeserve.frontend.images.decoding import decode
from moeserve.ipc.images import Image
from tests.support.qwen import publish_with_vision, read_tensors, write_hybrid

TOKENS = {"image_token_id": 317, "vision_start_token_id": 318, "vision_end_token_id": 319}
TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "num_heads": 2,
    "intermediate_size": 80,
    "num_position_embeddings": 25,
    "out_hidden_size": 128,
}
PROCESSOR = {
    "size": {"shortest_edge": 4 * 32**2, "longest_edge": 40 * 32**2},
    "patch_size": 16,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}


def picture(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def prompt_of(format, *parts):
    """From lists of token ids and pictures, to a Submit's prompt and images."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        file, size = saved(part), format.fit(*part.size)
        pixels, count = decode(file, size, format.pads(*part.size)), format.tokens(*size)
        images.append(Image(sha256(file).digest(), *size, len(tokens) + len(format.opening), count, pixels))
        tokens += [*format.opening, *[format.token_id] * count, *format.closing]
    return tokens, images


def random_tower(config, generator):
    from transformers import AutoModel

    with torch.device("meta"):
        shapes = {name: value.shape for name, value in AutoModel.from_config(config).state_dict().items()}
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator, device=generator.device)
        flat = name.endswith("weight") + 0.2 * noise
        tensors[name] = (flat if len(shape) == 1 else noise * shape[1:].numel() ** -0.5).bfloat16()
    return tensors


@dataclass
class SeeingQwen:
    folder: Path
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    @cached_property
    def oracle(self):
        from transformers import AutoModelForImageTextToText

        model, report = AutoModelForImageTextToText.from_pretrained(
            self.folder, dtype=self.dtype, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"], report
        return model.to(self.device)

    @torch.no_grad()
    def logprobs(self, token_ids, images, pictures):
        from transformers import Qwen2VLImageProcessorPil

        inputs = Qwen2VLImageProcessorPil.from_pretrained(self.folder)(pictures, return_tensors="pt")
        ids = torch.tensor([token_ids], device=self.device)
        kinds = (ids == TOKENS["image_token_id"]).int()
        output = self.oracle(ids, mm_token_type_ids=kinds, use_cache=False, **inputs.to(self.device))
        return output.logits[0].float().log_softmax(-1).cpu()


def write_seeing(folder, family, processor=PROCESSOR, **overrides):
    from transformers import AutoConfig

    width = write_hybrid(folder, family, **overrides).config.hidden_size
    publish_with_vision(folder)
    config = json.loads((folder / "config.json").read_text()) | TOKENS
    config["vision_config"] = TOWER | {"out_hidden_size": width}
    config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    tower = random_tower(AutoConfig.from_pretrained(folder).vision_config, torch.Generator().manual_seed(1))
    tensors = read_tensors(folder) | {f"model.visual.{name}": value for name, value in tower.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return SeeingQwen(folder)
