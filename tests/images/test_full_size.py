"""The towers at their published sizes, and three-part positions in the GPU's kernels."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from moeserve.engine.runner.encoder import ImageEncoder
from moeserve.frontend.images.decoding import decode, read_size
from moeserve.ipc.images import Image
from moeserve.layers.builder import Builder
from moeserve.models.vision.deepseek import DeepseekTower
from moeserve.models.vision.qwen import QwenTower
from moeserve.models.vision.tower import VisionSettings
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Encode
from moeserve_kernels.core.selection import ERROR_RATIO, Selector
from moeserve_kernels.core.target import Target
from tests.images.test_models import Question, sampling, text
from tests.models.test_deepseek_full_width import FAMILIES
from tests.support import deepseek_vision
from tests.support.exposing import write_config
from tests.support.graphs import counting_replays
from tests.support.offline import Offline
from tests.support.runners import assert_errors_near_the_references, runner_for, values
from tests.support.vision import PROCESSOR, SeeingQwen, picture, random_tower, saved, write_seeing

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
FLAGS = f"--max-model-len 2048 --max-num-batched-tokens 512 --kv-cache-memory-bytes {2**29}"
SCREENSHOT = 1920, 1080
V41 = {
    "num_hidden_layers": 32,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "intermediate_size": 2816,
    "patch_size": 14,
    "downsample_ratio": 3,
}
WIDE = {
    "hidden_size": 1024,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 2,  # every token takes both, so no flipped choice hides a fault
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
SPARSE = {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 256, "ple_layer_ids": []}


def embeddings(make_tower, tensors, file, dtype):
    """Of a tower that is built from `tensors`, and the pixels that it was shown."""
    source = SimpleNamespace(tensor=lambda name, shape, dtype, rows: tensors[name].to(DEVICE, dtype))
    tower = make_tower(Builder(source, Selector(Target.detect(DEVICE, dtype)), Meshes(), 64, 1))
    own = read_size(file, 2**27)
    size, encoder = tower.format.fit(*own), ImageEncoder(tower, torch.device(DEVICE))
    image = Image(b"", *size, 0, tower.format.tokens(*size), decode(file, size, tower.format.pads(*own)))
    encoder.capture_graphs()
    with torch.inference_mode():
        encoder.advance(Encode(image, 0, (1 + len(tower.blocks)) * image.slices, []))
    return encoder.embeddings[b""], torch.tensor(np.array(image.pixels), device=DEVICE).view(*size[::-1], 3)


def assert_matches(exact, rounded, truth, reference):
    errors = [float((x.float() - truth).norm() / truth.norm()) for x in (exact, rounded, reference)]
    print("relative errors in float32, in BF16, and the reference's in BF16:", errors)
    assert errors[0] < 1e-4 and errors[1] < ERROR_RATIO * errors[2]


@pytest.mark.parametrize("size", [SCREENSHOT, (400, 400), (1920, 1200)], ids=["whole", "graphs", "slices"])
@torch.no_grad()
def test_qwens_tower_matches_transformers(size):
    from transformers import AutoModel, Qwen2VLImageProcessorPil, Qwen3_5MoeVisionConfig

    config, screenshot = Qwen3_5MoeVisionConfig(out_hidden_size=2048), picture(*size)
    tensors = random_tower(config, torch.Generator(DEVICE).manual_seed(0))
    processor = PROCESSOR | {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    outer = {"vision_config": config.to_dict(), "vocab_size": 248320, "hidden_size": 2048}
    exact, rounded = (
        embeddings(
            lambda build: QwenTower(build, VisionSettings(outer, processor, {})),
            tensors,
            saved(screenshot),
            dtype,
        )[0]
        for dtype in (torch.float32, torch.bfloat16)
    )
    inputs = Qwen2VLImageProcessorPil(**processor)([screenshot], return_tensors="pt").to(DEVICE)

    def oracle(dtype):
        with torch.device(DEVICE), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            model = AutoModel.from_config(config, dtype=dtype)
            model.load_state_dict(tensors)
            return model(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output

    assert_matches(exact, rounded, oracle(torch.float32), oracle(torch.bfloat16))


@torch.no_grad()
def test_deepseeks_tower_matches_its_reference():
    config, file = SimpleNamespace(**V41), saved(picture(*SCREENSHOT))
    tensors = deepseek_vision.random_tower(config, 5120, DEVICE)
    settings = VisionSettings({"vision_config": V41, "vocab_size": 129280, "hidden_size": 5120}, {}, {})
    (exact, pixels), (rounded, _) = (
        embeddings(lambda build: DeepseekTower(build, settings, 0), tensors, file, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    truth, reference = (
        deepseek_vision.span(config, {name: x.to(DEVICE, dtype) for name, x in tensors.items()}, pixels)
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert_matches(exact, rounded, truth, reference)


@pytest.mark.parametrize(("family", "more"), [("qwen3_5_moe_text", {}), ("qwen4_exp_text", SPARSE)])
def test_the_kernels_and_graphs_follow_three_part_positions(tmp_path, family, more):
    processor = PROCESSOR | {"size": {"shortest_edge": 2**12, "longest_edge": 2**20}}
    write_seeing(tmp_path, family, processor, **WIDE | more)
    runner = runner_for(tmp_path, FLAGS, DEVICE)
    question = Question(runner, text(5), picture(900, 700), text(40, 1), picture(300, 420, 1))
    params = replace(sampling(60, prompt_logprobs=20), logprobs=20)

    def check():
        reply = question.answer(Offline(runner, max_step_tokens=300), params)
        entries, tokens = reply.prompt_logprobs + reply.logprobs, (question.tokens + reply.token_ids)[:-1]
        ids, ours = (
            torch.tensor([getattr(e, field) for e in entries]) for field in ("top_ids", "top_logprobs")
        )
        reference, truth = (
            oracle.logprobs(tokens, None, question.pictures).gather(1, ids) for oracle in oracles
        )
        for part in slice(len(question.tokens)), slice(len(question.tokens), None):
            assert_errors_near_the_references(ours[part], reference[part], truth[part])

    oracles = [SeeingQwen(tmp_path, dtype, DEVICE) for dtype in (torch.bfloat16, torch.float32)]
    with counting_replays(runner) as replays:
        check()
    forwards = [key for key, phase in replays.elements() if phase == "forward"]
    assert len(forwards) > 50 and sum(key.chunk_tokens for key in forwards) >= len(question.tokens)
    with patch.object(runner._parts.encoder.tower, "mrope", None), pytest.raises(AssertionError):
        check()


def test_v41s_kernels_route_and_hash_images_as_their_references_do(tmp_path):
    config, quantization = FAMILIES["V4.1"]
    seeing = {"vision_config": V41 | {"num_hidden_layers": 1}, "image_token_id": 317, "n_routed_experts": 8}
    write_config(tmp_path, config | seeing, quantization)
    plain = Target(torch.device(DEVICE))

    def logprobs(target, flags=""):
        runner = runner_for(tmp_path, f"{FLAGS} --load-format dummy {flags}", DEVICE, target)
        question = Question(runner, text(50), picture(700, 600), text(100, 1))
        with counting_replays(runner) as replays:
            reply = question.answer(Offline(runner, max_step_tokens=200), sampling(1, prompt_logprobs=0))
        replayed = sum(key.chunk_tokens for key, phase in replays.elements() if phase == "forward")
        assert flags or replayed >= len(question.tokens)
        return values(reply.prompt_logprobs)

    references = (logprobs(target, "--enforce-eager") for target in (plain, plain.exact()))
    assert_errors_near_the_references(logprobs(None), *references)
