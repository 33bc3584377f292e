"""Every layout, on real processes, gives the logprobs of transformers and of one rank."""

from dataclasses import fields, replace
from itertools import product

import pytest
import torch

from moeserve.config import ModelSettings
from moeserve.layers.batch import Batch
from moeserve.loader.model_loader import load_model
from moeserve.parallel.load import ExpertLoad
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import hidden_states
from tests.support.ranks import layout, run_ranks

# The tokens of each data-parallel rank. One token alone leaves at least two of four ranks with none to serve.
STEPS = {"one request": (0, 9, 0, 0), "one token": (1, 0, 0, 0), "uneven burst": (3, 37, 0, 12)}
TOKENS = torch.randint(999, (4, 37), generator=torch.Generator().manual_seed(0)).tolist()
FORCED = ["high-throughput", "low-latency"]


@pytest.fixture(scope="module")
def one_rank(checkpoints):
    """For each checkpoint, the logprobs of each whole row of TOKENS."""
    target, results = Target.detect("cpu").exact(), {}
    for name, checkpoint in checkpoints.items():
        loaded = load(checkpoint.folder, Meshes(), Selector(target))
        results[name] = [logprobs(loaded, row, len(row), target.device) for row in TOKENS]
    return results


def load(folder, meshes, selector):
    return load_model(ModelSettings(model=str(folder), max_model_len=64), selector, meshes)


@torch.no_grad()
def logprobs(loaded, token_ids, most_tokens, device, fixed_shapes=False):
    """An idle rank runs one row of padding."""
    pages = ScatteredPages([64], loaded.page_size, device)
    paged = pages.batch(chunks=[(1, 0, len(token_ids))]) if token_ids else pages.batch(decodes=[(0, 0)])
    ids = torch.tensor(token_ids or [0], dtype=torch.int32, device=device)
    caches = {
        pool.name: torch.zeros(pages.num_pages, *pool.shape, dtype=pool.dtype, device=device)
        for pool in loaded.pools
    }
    batch = Batch(
        **{field.name: getattr(paged, field.name) for field in fields(paged) if field.init},
        token_ids=ids,
        token_slots=torch.full_like(ids, bool(token_ids)),
        history=ids.expand(2, -1),
        caches=caches,
        max_rank_tokens=most_tokens,
        fixed_shapes=fixed_shapes,
    )
    return (
        loaded.model.logits(hidden_states(loaded.model, batch)[: len(token_ids)])
        .log_softmax(dim=-1)
        .cpu()
        .numpy()
    )


def run_steps(meshes, rank, folders, modes):
    replica, selector, results = (
        rank // meshes.tensor.size,
        Selector(Target.detect(meshes.device).exact()),
        {},
    )
    for name, folder in folders.items():
        for mode in modes:
            loaded = load(folder, replace(meshes, dispatch=mode, load=ExpertLoad(meshes.expert)), selector)
            for (step, lengths), fixed in product(STEPS.items(), (False, True)):
                own = TOKENS[replica][: lengths[replica]]
                results[name, mode, fixed, step] = logprobs(loaded, own, max(lengths), meshes.device, fixed)
    return results


def test_one_rank_matches_transformers(checkpoints, one_rank):
    for name, checkpoint in checkpoints.items():
        assert abs(one_rank[name][1] - checkpoint.logprobs(TOKENS[1]).numpy()).max() < 1e-3


@pytest.mark.parametrize(
    ("dp", "tp", "ep", "nnodes", "modes"),
    [
        pytest.param(4, 1, True, 1, ["auto"], id="DP4+EP4"),
        pytest.param(1, 4, True, 1, ["auto"], id="TP4+EP4"),
        pytest.param(1, 4, True, 1, FORCED, id="TP4+EP4 through the wire", marks=pytest.mark.slow),
        pytest.param(2, 2, True, 1, ["auto"], id="DP2xTP2+EP4"),
        pytest.param(1, 4, False, 1, ["auto"], id="TP4"),
        pytest.param(2, 2, False, 1, ["auto"], id="DP2xTP2", marks=pytest.mark.slow),
        pytest.param(4, 1, True, 2, ["auto"], id="DP4+EP4 on two nodes", marks=pytest.mark.slow),
        pytest.param(3, 1, True, 1, ["auto"], id="DP3+EP3", marks=pytest.mark.slow),
    ],
)
def test_a_layout_gives_the_logprobs_of_one_rank(dp, tp, ep, nnodes, modes, checkpoints, one_rank, device):
    """In `auto`, steps with fixed shapes take the low-latency mode and others the high-throughput one."""
    folders = {name: checkpoint.folder for name, checkpoint in checkpoints.items()}
    for rank, results in enumerate(
        run_ranks(layout(dp, tp, ep, device, nnodes=nnodes), run_steps, folders, modes)
    ):
        assert len(results) == len(checkpoints) * len(modes) * 2 * len(STEPS)
        for (name, mode, fixed, step), actual in results.items():
            expected = one_rank[name][rank // tp][: STEPS[step][rank // tp]]
            assert actual.shape == expected.shape
            assert abs(actual - expected).max(initial=0) < 1e-3, (rank, name, mode, fixed, step)
