"""DeepSeek V4 against transformers, and V4.1 against a plain reference."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.config import ModelSettings
from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.ngram_embedding import primes_from
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.formats.paging import Decodes
from tests.support.checkpoints import forward_logprobs, hidden_states, load_exact
from tests.support.deepseek import NGRAM_DRAFTS, assert_engine_matches, write_published_v4, write_v4
from tests.support.deepseek_v41 import write_v41
from tests.support.offline import Offline
from tests.support.ranks import layout, run_ranks
from tests.support.runners import greedy, random_prompt, runner_for

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return write_v4(tmp_path_factory.mktemp("v4"), compress_rate_hca=16)


@pytest.fixture(scope="module")
def v41(tmp_path_factory):
    return write_v41(tmp_path_factory.mktemp("v41"))


def test_published_v4_equals_transformers_however_it_is_scheduled(tmp_path):
    assert_engine_matches(tmp_path, write_published_v4(tmp_path).logprobs, 133)


def test_a_saved_v4_does_too_with_drafts(v4):
    assert_engine_matches(v4.folder, v4.logprobs, 139, NGRAM_DRAFTS)


@pytest.mark.parametrize("drafts", [None, NGRAM_DRAFTS], ids=["", "drafts"])
def test_v41_equals_its_reference_however_it_is_scheduled(v41, drafts):
    assert_engine_matches(v41.folder, v41.logprobs, 75, drafts)


@pytest.mark.parametrize("too_short", [0, 1])
def test_v41s_last_layers_need_exactly_their_reach_of_a_prompt(v41, too_short):
    runner, prompt = runner_for(v41.folder), random_prompt(96)
    assert runner._batches._reach < 40
    runner._batches._reach -= too_short
    engine = Offline(runner, prefix_caching=False)
    _, reply = engine.generate([prompt[:50], prompt], greedy(12, logprobs=20))
    ids = torch.tensor([entry.top_ids for entry in reply.logprobs])
    expected = v41.logprobs(prompt + reply.token_ids)[95:-1].gather(1, ids)
    error = (torch.tensor([entry.top_logprobs for entry in reply.logprobs]) - expected).abs().max()
    assert (error > 1e-4) == bool(too_short)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("v4", {"index_topk": 128}),
        ("v4", {"sliding_window": 9}),
        ("v41", {"index_topk": 128}),
        ("v41", {"candidate_topk_blocks": 128}),
        ("v41", {"engram_pad_token_id": 40}),
    ],
    ids=str,
)
def test_these_models_are_sensitive_to(request, family, change):
    checkpoint = request.getfixturevalue(family)
    changed = forward_logprobs(load_exact(checkpoint.folder, hf_overrides=change), PROMPT)
    assert (changed - checkpoint.logprobs(PROMPT)).abs().max() > 0.05


def load_compact(folder):
    return load_model(
        ModelSettings(model=str(folder)), Selector(Target.detect("cpu").exact()), fp8_cache=True
    )


def test_v4s_compact_caches_are_smaller_and_near(v4):
    wide, compact = load_exact(v4.folder), load_compact(v4.folder)
    pairs = [pair for pair in zip(wide.pools, compact.pools, strict=True) if pair[0].dtype == torch.uint8]
    assert all(2.5 * small.shape[0] < large.shape[0] for large, small in pairs)
    assert 0 < (forward_logprobs(compact, PROMPT) - v4.logprobs(PROMPT)).abs().median() < 0.2


def test_v41s_compact_caches_round_each_kind_of_row_to_its_format(v41):
    def rounded(x, format):
        cache = LatentCache.poisoned(len(x), FORMATS[format].resized(x.shape[1], 0), 1, x.device)
        cache.write(torch.arange(len(x)), x)
        return cache.read(torch.arange(len(x)))

    ours = forward_logprobs(load_compact(v41.folder), PROMPT)
    assert (ours - replace(v41, as_cached=rounded).logprobs(PROMPT)).abs().median() < 1e-3


def test_the_primes_fill_the_published_tables_exactly():
    primes = primes_from(16_000_000)
    assert [sum(islice(primes, 24)) for _ in range(2)] == [384_006_168, 384_016_682]


def sharded_logprobs(meshes, rank, folders):
    selector = Selector(Target.detect("cpu").exact())
    models = (load_model(ModelSettings(model=str(folder)), selector, meshes) for folder in folders)
    return [forward_logprobs(loaded, PROMPT).numpy() for loaded in models]


def test_tensor_and_expert_parallel_ranks_agree(v4, v41):
    for results in run_ranks(layout(1, 2, True, "cpu"), sharded_logprobs, [v4.folder, v41.folder]):
        for ours, checkpoint in zip(results, (v4, v41), strict=True):
            assert abs(ours - checkpoint.logprobs(PROMPT).numpy()).max() < 1e-3


@pytest.mark.parametrize("family", ["v4", "v41"])
@pytest.mark.parametrize("rows", [0, 2])
def test_an_idle_rank_runs_only_padding_or_nothing(request, family, rows):
    loaded = load_exact(request.getfixturevalue(family).folder)
    zeros, table = torch.zeros(rows, dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    batch = Batch(
        positions=zeros,
        rope_positions=zeros,
        cache_rows=zeros,
        page_table=table,
        decodes=Decodes(zeros, zeros) if rows else None,
        chunks=None,
        token_ids=zeros,
        token_slots=zeros,
        history=table,
        caches={pool.name: torch.zeros(1, *pool.shape, dtype=pool.dtype) for pool in loaded.pools},
        max_rank_tokens=2,
        fixed_shapes=False,
    )
    hidden = hidden_states(loaded.model, batch)
    assert len(hidden) == rows and hidden.isfinite().all()


@pytest.mark.parametrize("experts", [(3, 3), (0, 8), (-1, 2)])
def test_a_bad_routing_table_is_refused(v4, tmp_path, experts):
    (tmp_path / "config.json").write_bytes((v4.folder / "config.json").read_bytes())
    tensors = {name: value.clone() for name, value in load_file(v4.folder / "model.safetensors").items()}
    tensors["model.layers.0.ffn.gate.tid2eid"][5] = torch.tensor(experts)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match="tid2eid"):
        load_exact(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 2]}, "every layer"),
        ({"kv_source_layer_ids": [1]}, "layer 3 without"),
        ({"index_source_layer_ids": [3]}, "layer 1 without"),
        ({"engram_compressed_vocab_size": 7}, "classes of token"),
        ({"engram_num_embeddings": [10]}, "engram_num_embeddings"),
        ({"o_groups": 3}, "must divide"),
        ({"index_topk": 0}, "index_topk"),
        ({"engram_pad_token_id": 320}, "out of range"),
        ({"engram_vocab_size": 10**4}, "must be at least"),
    ],
    ids=str,
)
def test_a_config_that_contradicts_itself_is_refused(v41, change, message):
    with pytest.raises(StartupError, match=message):
        load_exact(v41.folder, hf_overrides=change)
