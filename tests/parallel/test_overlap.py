"""Steps that run as two halves, on ranks that are laid out as two nodes."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

from moeserve.cli.flags import parse_settings
from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup import step_costs
from moeserve.engine.startup.build import build_runner
from moeserve.ipc.protocol import SamplingParams
from tests.support.deepseek import write_v32
from tests.support.deepseek_vision import write_seeing_v41
from tests.support.draft_heads import HEADS
from tests.support.offline import Offline
from tests.support.ranks import Gathering, layout, run_ranks
from tests.support.runners import EXACT, SMALL, random_prompt, values
from tests.support.server import wait_until
from tests.support.vision import TOKENS, picture, prompt_of, write_seeing

# The prompts that each rank gets before each step. The cut falls within a chunk, between two, and after the
# decodes; a rank is idle, has one token, or only decodes.
ARRIVALS = [
    [[90], [], [1], [20, 20]],
    [[], [], [61], [1]],
    [[35], [], [], []],
]
# So hot that the shared noise makes a random head's drafts often right.
SAMPLING = SamplingParams(5, temperature=3.0, logprobs=0, logit_bias={TOKENS["image_token_id"]: -100.0})
PICTURE = picture(130, 100)


@dataclass
class Exchange:
    work: dist.Work
    beside: list = field(default_factory=list)  # what the rank computed before it waited


@contextmanager
def watching_the_network(meshes, runner):
    """Yields each dispatch and combine across nodes. Any that is open must end with no wait by its rank."""
    exchanges, unawaited, start = [], [], dist.all_to_all_single
    network = meshes.across_and_within_nodes[0].transport

    def all_to_all(incoming, *rest, group, **options):
        work = start(incoming, *rest, group=group, **options)
        if group is not network or incoming.dim() == 1:  # the counts
            return work
        exchanges.append(exchange := Exchange(work))
        unawaited.append(exchange)
        return SimpleNamespace(wait=lambda: (unawaited.remove(exchange), work.wait()))

    def noting(name, compute):
        def call(*arguments):
            for exchange in unawaited:
                wait_until(exchange.work.is_completed)
                exchange.beside.append(name)
            return compute(*arguments)

        return call

    layers = runner._parts.model.decoder.layers
    kinds = {type(layer.attention.sublayer): "attention" for layer in layers}
    kinds[type(layers[-1].mlp.sublayer.experts)] = "experts"
    with ExitStack() as held:
        held.enter_context(patch.object(dist, "all_to_all_single", all_to_all))
        for kind, name in kinds.items():
            held.enter_context(patch.object(kind, "__call__", noting(name, kind.__call__)))
        yield exchanges


def serve(meshes, rank, runner, arrivals, scored=False):
    """Each request's prompt, images and reply, and the logits of every draft."""
    engine, requests, drafts = Offline(runner, peers=Gathering(meshes)), [], []
    choose, steps = HeadDrafter._choose, iter(arrivals)

    def recording(drafter, logits, slots, *rest):
        drafts.extend(logits[slots != 0].tolist())
        return choose(drafter, logits, slots, *rest)

    with patch.object(HeadDrafter, "_choose", recording):
        while (new := next(steps, None)) or not meshes.minimum(all(r.finish_reason for *_, r in requests))[0]:
            for length in new[rank] if new else ():
                prompt, images = random_prompt(length, 10 * length + len(requests), 317), []
                if runner.capacity.encoder and length > 50:  # the cut falls within the image
                    middle = length // 2
                    parts = prompt[:middle], PICTURE, prompt[middle:]
                    prompt, images = prompt_of(runner.capacity.encoder.format, *parts)
                sampling = replace(SAMPLING, prompt_logprobs=0 if scored else None)
                requests.append((prompt, images, engine.submit(prompt, sampling, images=images)))
            engine.loop.step()
            engine.loop.commit()
    return requests, drafts


def serve_in_halves_and_whole(meshes, rank, folder, flags):
    argv = f"{folder} {SMALL} -dp 4 -ep --nnodes 2 --dbo-prefill-token-threshold 16".split()
    with patch.object(step_costs, "time_steps", return_value=()):
        runner = build_runner(parse_settings(argv + flags, environ={}), folder, meshes)
    whole = ModelRunner(runner._parts, replace(runner.capacity, overlap_tokens=None))
    with watching_the_network(meshes, runner) as exchanges:
        requests, drafts = serve(meshes, rank, runner, ARRIVALS)
    requests += serve(meshes, rank, runner, ARRIVALS[:1], scored=True)[0]
    expected_drafts = serve(meshes, rank, whole, ARRIVALS)[1] if runner.capacity.max_drafts else []
    return requests, drafts, expected_drafts, [set(exchange.beside) for exchange in exchanges]


def headed(family, folder):
    checkpoint = HEADS[family]().save(folder)
    return checkpoint, ["--speculative-config", checkpoint.speculative_config]


MODELS = {
    **{family: partial(headed, family) for family in HEADS},
    "V3.2": lambda folder: (write_v32(folder), []),
    "V4.1 with images": lambda folder: (write_seeing_v41(folder), []),
    "Qwen3.5 with images": lambda folder: (write_seeing(folder, "qwen3_5_moe_text"), []),
    "Flash-Next with images": lambda folder: (write_seeing(folder, "qwen4_exp_text"), []),
}
QUICK = ["V4.1 DSpark"]


@pytest.mark.parametrize(
    "model", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_halves_give_the_models_logprobs_while_each_hides_the_others_exchanges(model, tmp_path):
    checkpoint, flags = MODELS[model](tmp_path)
    results = run_ranks(
        layout(4, 1, True, nnodes=2), serve_in_halves_and_whole, tmp_path, flags + EXACT.split()
    )
    for requests, drafts, expected_drafts, beside in results:
        for prompt, images, reply in requests:
            tokens = prompt + reply.token_ids
            seen = [images, [PICTURE] * len(images)] if "images" in model else []
            expected = checkpoint.logprobs(tokens, *seen)[range(len(tokens) - 1), tokens[1:]]
            actual = values((reply.prompt_logprobs or []) + reply.logprobs)
            assert len(actual) >= SAMPLING.max_tokens
            assert (actual - expected[-len(actual) :]).abs().max() < 1e-3
        torch.testing.assert_close(torch.tensor(drafts), torch.tensor(expected_drafts), atol=1e-3, rtol=0)
        # The first layer's dispatches and combines, for one half and then the other.
        assert beside[:4] == [{"attention"}, {"experts"}, {"experts"}, {"attention"}]
    assert bool(results[0][1]) == bool(flags)
