"""The CUDA kernels at small shapes: for real on Hopper, and emulated where there is no GPU."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.activations import Fp8Activations, Fp8Format, in_format
from moeserve_kernels.ops.attention.gqa.hopper_attention import HopperAttention
from moeserve_kernels.ops.gemm import (
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
    hopper_layout,
)
from moeserve_kernels.ops.gemm.base import ExpertGroups, GemmLoad
from moeserve_kernels.ops.gemm.hopper_bf16 import Bf16Tile, FewTokenGemm, HopperBf16Linear, HopperBf16Mlp
from moeserve_kernels.ops.gemm.hopper_linear import HopperGemm, HopperGroupedLinear, HopperLinear, HopperMlp
from moeserve_kernels.ops.gemm.hopper_tiles import (
    AlternatingTile,
    CombineTile,
    GemvTile,
    PersistentTile,
    SplitKTile,
)
from moeserve_kernels.ops.moe.experts import Experts
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from tests.kernels.test_attention import assert_steps_match, attention_spec, run_steps
from tests.kernels.test_experts import experts_spec, run_on
from tests.kernels.test_gemm import mlp_spec, with_outliers
from tests.support.matching import assert_matches

pytestmark = pytest.mark.usefixtures("hopper")
SLOW = pytest.mark.slow


@pytest.fixture
def target(target):
    """With so few blocks, each goes round its ring of buffers even at these sizes."""
    return replace(target, num_sms=4)


@pytest.mark.parametrize(
    ("format", "tokens"),
    [("fp8", 5), ("fp8", 150), ("fp8", 270), ("fp8-channel", 20), ("mxfp4", 11), ("nvfp4", 150)],
)
def test_linear_with_a_partial_panel(target, format, tokens):
    spec = LinearSpec(random_weight(format, 328, 384, device=target.device))

    def run(linear):
        return linear(in_format(with_outliers(linear.target, tokens, 384), linear.input_format))

    assert_matches(HopperLinear, Linear, spec, target, run)


@pytest.mark.parametrize(
    ("format", "tile"),
    [
        ("fp8-channel", PersistentTile(128, 128, 2, staged=True)),
        pytest.param("fp8", PersistentTile(16, 128, 1, ctas_per_sm=2), marks=SLOW),
        pytest.param("nvfp4", PersistentTile(32, 128, 2), marks=SLOW),
        pytest.param("fp8", SplitKTile(16, 2), marks=SLOW),
        pytest.param("fp8-channel", AlternatingTile(64, 128, 1), marks=SLOW),
    ],
)
def test_float32_results_are_the_bfloat16_ones_before_rounding(target, monkeypatch, format, tile):
    force(monkeypatch, tile)
    weight, x = random_weight(format, 328, 256, device=target.device), with_outliers(target, 37, 256)
    wide, narrow = (HopperLinear(LinearSpec(weight, float32), target)(x) for float32 in (True, False))
    assert torch.equal(wide.bfloat16(), narrow)
    assert not torch.equal(wide, narrow.float())


@pytest.mark.parametrize(
    ("format", "count", "tokens"),
    [("fp8", 3, 1), ("fp8", 3, 80), ("nvfp4", 4, 20), pytest.param("nvfp4", 3, 80, marks=SLOW)],
)
def test_experts(target, format, count, tokens):
    spec = experts_spec(format, count, 128, 256, 2, target.device)
    assert_matches(HopperExperts, Experts, spec, target, run_on(tokens, spec))


@pytest.mark.parametrize(
    "format", ["mxfp4-ue8m0", *(pytest.param(name, marks=SLOW) for name in ("nvfp4", "fp8-channel"))]
)
def test_the_down_gemv_sums_each_tokens_experts(target, monkeypatch, format):
    """Ten K blocks take two loads of the inputs."""
    force(monkeypatch, GemvTile(4, 1, 2, 4))
    monkeypatch.setattr(HopperExperts, "combine_tile", lambda *_: CombineTile(2, 1, 3, 1))
    spec = experts_spec(format, 3, 1280, 128, 2, target.device)
    assert_matches(HopperExperts, Experts, spec, target, run_on(3, spec))


@pytest.mark.parametrize("tile", [AlternatingTile(64, 128, 1), PersistentTile(128, 128, 2)])
def test_dense_fp8_tiles_hand_over_odd_runs_of_blocks(target, monkeypatch, tile):
    """Nine or six tiles of 21 blocks are shared between four CTAs."""
    force(monkeypatch, tile)
    spec, tokens = LinearSpec(random_weight("fp8", 328, 2688, device=target.device)), 2 * tile.block_m + 9
    assert_matches(HopperLinear, Linear, spec, target, lambda f: f(with_outliers(f.target, tokens, 2688)))


def watch_hand_overs(monkeypatch, gemm, tile):
    """Stream-K's sums, which each launch finds full of NaN, and its flags."""
    extras = gemm._extras
    sums, flags, *_ = extras(tile, None)
    monkeypatch.setattr(gemm, "_extras", lambda *args: (sums.fill_(torch.nan), *extras(*args)[1:]))
    return sums, flags


def force(monkeypatch, tile):
    monkeypatch.setattr(HopperGemm, "tile", lambda *_: tile)


@pytest.mark.parametrize(
    ("format", "tile", "count", "top_k", "tokens"),
    [
        ("nvfp4", GemvTile(4, 1, 2, 4, sorted=True), 8, 2, 24),
        pytest.param("fp8", GemvTile(4, 1, 2, 4, sorted=True), 3, 2, 3, marks=SLOW),
        pytest.param("nvfp4", GemvTile(4, 1, 2, 4, sorted=True), 40, 7, 40, marks=SLOW),
        ("nvfp4", PersistentTile(16, 128, 2, 2, by_warp=True), 35, 3, 32),
        pytest.param("mxfp4-ue8m0", GemvTile(4, 1, 2, 4, sorted=True), 3, 2, 5, marks=SLOW),
    ],
)
def test_blocks_sort_topk_ids_for_themselves(target, monkeypatch, format, tile, count, top_k, tokens):
    force(monkeypatch, tile)
    spec = experts_spec(format, count, 128, 256, top_k, target.device)
    assert_matches(HopperExperts, Experts, spec, target, run_on(tokens, spec))


@pytest.mark.parametrize(
    ("format", "tile", "tokens"),
    [
        ("fp8", PersistentTile(16, 128, 2), 30),
        ("mxfp4-ue8m0", PersistentTile(32, 128, 2, ctas_per_sm=2), 50),
        pytest.param("mxfp4-ue8m0", PersistentTile(16, 128, 2), 30, marks=SLOW),
        pytest.param("mxfp4-ue8m0", PersistentTile(128, 128, 2), 150, marks=SLOW),
        pytest.param("fp8-channel", PersistentTile(16, 128, 2, ctas_per_sm=2), 9, marks=SLOW),
        pytest.param("fp8", PersistentTile(32, 128, 2), 100, marks=SLOW),
    ],
)
def test_swapped_tiles_that_the_busiest_experts_overflow(target, monkeypatch, format, tile, tokens):
    force(monkeypatch, tile)
    spec = experts_spec(format, 5, 256, 384, 2, target.device)
    assert_matches(HopperExperts, Experts, spec, target, run_on(tokens, spec))


@pytest.mark.parametrize(
    ("format", "tile", "tokens"),
    [
        ("nvfp4", PersistentTile(16, 128, 2, 2, by_warp=True), 31),
        ("fp8", PersistentTile(16, 128, 2), 35),
        pytest.param("nvfp4", PersistentTile(16, 128, 2, 2), 35, marks=SLOW),
        pytest.param("fp8-channel", PersistentTile(16, 128, 2, 2), 31, marks=SLOW),
        pytest.param("mxfp4-ue8m0", PersistentTile(16, 128, 2, 2), 31, marks=SLOW),
    ],
)
def test_chained_gemms_give_the_bits_of_two_launches(target, monkeypatch, format, tile, tokens):
    """The busiest experts have two tiles of rows. A launch without any must also leave the counters zero."""
    force(monkeypatch, tile)
    spec = experts_spec(format, 6, 256, 512, 3, target.device)
    experts, run = HopperExperts(spec, target), run_on(tokens, spec)
    assert experts.chained.tile(GemmLoad(tokens, 3 * tokens))
    first = run(experts)
    nowhere = torch.full((tokens, 3), -1, dtype=torch.int32, device=target.device)
    experts.unweighted(with_outliers(target, tokens, 512), nowhere)
    second = run(experts)
    monkeypatch.setattr(experts.chained, "tile", lambda _: None)
    assert torch.equal(first, run(experts)) and torch.equal(first, second)


@pytest.mark.parametrize(
    ("format", "tile", "tokens"),
    [
        ("fp8", PersistentTile(128, 128, 2), 70),
        pytest.param("nvfp4", PersistentTile(16, 128, 2, by_warp=True), 13, marks=SLOW),
        pytest.param("mxfp4-ue8m0", PersistentTile(128, 128, 2), 70, marks=SLOW),
    ],
)
def test_a_tile_that_two_ctas_share_has_the_same_bits(target, monkeypatch, format, tile, tokens):
    """Five tiles are a wave and a quarter for four CTAs, and one wave for five."""
    force(monkeypatch, tile)
    spec = LinearSpec(random_weight(format, 1280, 1280, device=target.device))
    shared, whole = (HopperLinear(spec, replace(target, num_sms=ctas)) for ctas in (4, 5))
    x = in_format(with_outliers(target, tokens, 1280), shared.input_format)
    sums, flags = watch_hand_overs(monkeypatch, shared.gemm, tile)
    assert torch.equal(shared(x), whole(x))
    assert not sums.isnan().all()
    assert not flags.any()


@SLOW
@pytest.mark.parametrize(
    "tile",
    [PersistentTile(128, 128, 2), PersistentTile(128, 128, 2, staged=True), PersistentTile(64, 128, 2)],
    ids=["tall", "staged", "swapped"],
)
def test_shared_tiles_whose_rows_lie_past_2_to_the_31(target, monkeypatch, tile):
    """Only the last rows have an expert, so a CPU never touches the memory of the others."""
    force(monkeypatch, tile)
    gemm, live = HopperGemm(random_weight("fp8", 1, 1280, 1280, device=target.device), target), 40
    sums, _ = watch_hand_overs(monkeypatch, gemm, tile)
    x = in_format(with_outliers(target, live, 1280), gemm.input_format)

    def last_rows(tokens):
        values, scales = (part.new_empty(tokens, part.shape[1]) for part in (x.values, x.scales))
        values[-live:], scales[-live:] = x.values, x.scales
        members = torch.arange(tokens, dtype=torch.int32, device=target.device).roll(live)[None]
        groups = ExpertGroups(members.new_zeros(tokens, 1), 1.0, members.new_tensor([live]), members)
        return gemm(Fp8Activations(values, scales, x.format), groups)[-live:]

    assert torch.equal(last_rows(live), last_rows(2**31 // 1280 + 2 * live))
    assert not sums.isnan().all()


@SLOW
@pytest.mark.parametrize(("tiles", "shares"), [(7, True), (9, False)])
def test_long_rows_share_tiles_only_in_few_waves(target, monkeypatch, tiles, shares):
    force(monkeypatch, tile := PersistentTile(16, 128, 1))
    spec = LinearSpec(random_weight("fp8", 128 * tiles, 65 * 128, device=target.device))
    in_waves, at_once = (HopperLinear(spec, replace(target, num_sms=ctas)) for ctas in (2, tiles))
    sums, _ = watch_hand_overs(monkeypatch, in_waves.gemm, tile)
    x = in_format(with_outliers(target, 13, 65 * 128), in_waves.input_format)
    assert torch.equal(in_waves(x), at_once(x))
    assert bool(sums.isfinite().any()) == shares


@pytest.mark.parametrize("format", ["fp8", pytest.param("mxfp4-ue8m0", marks=SLOW)])
def test_experts_with_shared_tiles_of_uneven_heights(target, monkeypatch, format):
    force(monkeypatch, PersistentTile(32, 128, 2))
    spec = experts_spec(format, 3, 128, 1280, 2, target.device)
    assert_matches(HopperExperts, Experts, spec, replace(target, num_sms=3), run_on(45, spec))


@pytest.mark.parametrize(
    ("block_m", "count", "tokens"),
    [(80, 4, 110), pytest.param(80, 35, 70, marks=SLOW), pytest.param(128, 4, 170, marks=SLOW)],
)
def test_mxfp4_experts_shared_by_cost_have_the_bits_of_whole_tiles(
    target, monkeypatch, block_m, count, tokens
):
    """With a CTA for each tile, none is cut. In waves, rows this short would not be cut either."""
    force(monkeypatch, tile := PersistentTile(block_m, 128, 2))
    spec = experts_spec("mxfp4-ue8m0", count, 256, 384, 2, target.device)
    shared, whole = (HopperExperts(spec, replace(target, num_sms=ctas)) for ctas in (3, 3 * count))
    sums, flags = watch_hand_overs(monkeypatch, shared.gate_up, tile)
    run = run_on(tokens, spec)
    assert torch.equal(run(shared), run(whole))
    assert not sums.isnan().all()
    assert not flags.any()
    assert_matches(HopperExperts, Experts, spec, target, run)


@SLOW
def test_rows_of_experts_leave_by_bulk_stores(target):
    spec = experts_spec("fp8-channel", 3, 128, 384, 2, target.device)
    experts, load = HopperExperts(spec, target), GemmLoad(512, 1024)
    assert experts.down.tile(load).staged
    assert_matches(HopperExperts, Experts, spec, target, run_on(260, spec))


@pytest.mark.parametrize(
    ("format", "tile", "tokens"),
    [
        ("fp8", SplitKTile(32, 2), 45),
        ("nvfp4", SplitKTile(16, 3, by_warp=True), 9),
        pytest.param("fp8-channel", SplitKTile(16, 1), 16, marks=SLOW),
        pytest.param("mxfp4", SplitKTile(64, 3, 1), 70, marks=SLOW),
        ("fp8-channel", SplitKTile(64, 2, 1, swapped=False), 70),
    ],
)
def test_mlp_with_inputs_split_over_a_cluster(target, monkeypatch, format, tile, tokens):
    force(monkeypatch, tile)
    shapes = (384, 896), (384, 896), (136, 384)
    spec = MlpSpec(*(random_weight(format, *s, device=target.device, seed=i) for i, s in enumerate(shapes)))
    assert_matches(HopperMlp, Mlp, spec, target, lambda mlp: mlp(with_outliers(mlp.target, tokens, 896)))


@pytest.mark.parametrize(
    "tile",
    [SplitKTile(16, 2), pytest.param(PersistentTile(128, 128, 2, staged=True), marks=SLOW)],
    ids=["split-k", "persistent"],
)
def test_grouped_linear_writes_the_next_input(target, monkeypatch, tile):
    force(monkeypatch, tile)
    format = Fp8Format(power_of_two=True)
    spec = GroupedLinearSpec(random_weight("fp8-ue8m0", 512, 256, device=target.device), 2, format)

    def run(linear):
        output = linear(with_outliers(linear.target, 5, 512))
        assert output.format == format
        return output

    assert_matches(HopperGroupedLinear, GroupedLinear, spec, target, run)


def test_mxfp4_is_widened_to_fp8_exactly_over_26_octaves(target):
    weight = random_weight("mxfp4-ue8m0", 128, 256, device=target.device)
    exponents = 100 + torch.arange(128 * 8, device=target.device).view(128, 8) * 26 % 27
    weight = replace(weight, scales=exponents.to(torch.uint8), row_scales=torch.ones_like(weight.row_scales))
    one_hot = torch.eye(256, dtype=torch.bfloat16, device=target.device)[::17]
    assert torch.equal(HopperLinear(LinearSpec(weight), target)(one_hot).float(), weight.dequantize().T[::17])


@pytest.mark.parametrize(
    ("tile", "tokens", "float32"),
    [
        (Bf16Tile(1, 1, 1, 2, 3, 2), 3, False),
        pytest.param(Bf16Tile(2, 2, 2, 2, 1, 3), 13, True, marks=SLOW),
        (SplitKTile(16, 3), 13, True),
    ],
)
def test_bf16_with_partial_tiles(target, monkeypatch, tile, tokens, float32):
    monkeypatch.setattr(FewTokenGemm, "tile", lambda *_: tile)
    spec = LinearSpec(random_weight("bf16", 140, 896, device=target.device), float32)
    assert_matches(
        HopperBf16Linear, Linear, spec, target, lambda k: k(with_outliers(k.target, tokens, 1000)[:, :896])
    )


@pytest.mark.parametrize("tokens", [2, pytest.param(40, marks=SLOW)])
def test_bf16_mlp(target, tokens):
    target = replace(target, num_sms=12)
    spec = mlp_spec("bf16", 640 if tokens > 2 else 64, 640, target.device, limit=0.5)
    assert_matches(HopperBf16Mlp, Mlp, spec, target, lambda mlp: mlp(with_outliers(mlp.target, tokens, 640)))


STEPS = [
    ([], [(1, 0, 70), (2, 0, 3)]),
    ([(2, 4)], [(1, 70, 190), (3, 0, 1)]),
    ([(1, 193), (0, 0), (2, 7), (3, 4)], [], 3),
    ([(1, 194)], []),
    ([(0, 0)] * 33 + [(1, 195)], []),
    ([], [(1, 195, 245)]),
    ([(1, 266), (2, 28)], [], 21),
]


@pytest.mark.parametrize(
    ("shape", "deterministic"),
    [
        ({"heads": 3, "kv_heads": 1, "dim": 128, "page_size": 64, "output_format": Fp8Format()}, False),
        pytest.param(
            {"heads": 2, "kv_heads": 2, "dim": 128, "rotary": 32, "qk_norms": None}, False, marks=SLOW
        ),
        pytest.param({"heads": 2, "kv_heads": 2, "dim": 64}, True, marks=SLOW),
    ],
)
def test_attention_with_nan_in_unused_cache(target, shape, deterministic):
    spec, target = attention_spec(target, **shape), replace(target, deterministic=deterministic)
    assert_steps_match(HopperAttention, spec, target, run_steps((266, 28, 4), STEPS))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_weights_are_prefetched_only_if_most_experts_will_be_read(target, format):
    spec = experts_spec(format, 16, 128, 256, 2, target.device)
    experts = HopperExperts(spec, target)
    assert experts.likely_reads(7) is None
    assert HopperExperts(replace(spec, live_share=0.5), target).likely_reads(8) is None
    blocks = experts.likely_reads(8)
    assert blocks.data_ptr() == experts.gate_up.weights[0].data_ptr()
    assert blocks.shape[1] % 16 == 0 and blocks.stride(0) % 16 == 0


def test_repacking_in_pieces_gives_the_same_bytes(monkeypatch):
    weight = random_weight("nvfp4", 3, 200, 256)
    whole = hopper_layout.lay_out(weight)
    monkeypatch.setattr(hopper_layout, "VALUES_AT_ONCE", 4 * 128 * 256)
    pieces = hopper_layout.lay_out(weight)
    assert whole.blocks.equal(pieces.blocks)
    assert whole.row_scales.equal(pieces.row_scales)


def test_repacking_leaves_no_gap_that_a_layer_would_fit_in():
    """Weights put in a freed temporary's memory strand the rest of it, which the KV cache then lacks."""
    weight = random_weight("nvfp4", 128, 768, 2048)  # one projection of Qwen3-30B-A3B's experts
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        kept = hopper_layout.lay_out(weight).blocks
    *_, temporary, largest = sorted(event.self_cpu_memory_usage for event in run.events())
    assert largest == kept.nbytes
    assert temporary < kept.nbytes / 2
