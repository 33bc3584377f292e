import json

import pytest

from moeserve.cli.flags import parse_settings
from moeserve.loader.expert_shapes import expert_shapes
from tests.support.exposing import DEEPSEEK_V3
from tests.tuning.samples import CONFIG


@pytest.mark.parametrize(
    ("flags", "shape", "share"),
    [([], (16, 256, 256), 1), (["-dp", "4", "-ep"], (4, 256, 256), 0.25), (["-tp", "2"], (16, 128, 256), 1)],
)
def test_shapes_are_those_of_one_rank(folder, flags, shape, share):
    [spec] = shapes_for(folder, CONFIG, *flags)
    assert (spec.gate.shape, spec.gate.format, spec.live_share) == (shape, "fp8 128x128", share)


def shapes_for(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return expert_shapes(parse_settings([str(folder), "--load-format", "dummy", *flags]))


@pytest.mark.parametrize("layout", [("-dp", "3"), ("-dp", "3", "-tp", "2")])
def test_an_uneven_split_has_both_its_shapes_tuned(folder, layout):
    counts = [spec.gate.shape[0] for spec in shapes_for(folder, CONFIG, *layout, "-ep")]
    assert counts == ([2, 3] if "-tp" in layout else [5, 6])


def test_every_count_of_a_placement_is_tuned(folder):
    held = [range(5), range(5, 12), range(10, 16), range(5)]
    layers = {"model.layers.0.mlp.experts": list(map(list, held))}
    (folder / "placed").write_text(json.dumps({"version": 1, "layers": layers}))
    specs = shapes_for(folder, CONFIG, "-dp", "4", "-ep", "--expert-placement", str(folder / "placed"))
    # The layer that it does not name is spread evenly.
    assert sorted((spec.gate.shape[0], 16 * spec.live_share) for spec in specs) == [
        (n, n) for n in range(4, 8)
    ]


def test_a_draft_head_in_another_format_is_tuned_too(folder):
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "model.layers.2*"]}
    config = DEEPSEEK_V3 | {"num_nextn_predict_layers": 1, "quantization_config": nvfp4}
    drafts = "--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'
    assert [spec.gate.format for spec in shapes_for(folder, config)] == ["nvfp4"]
    assert [spec.gate.format for spec in shapes_for(folder, config, *drafts)] == ["nvfp4", "bfloat16"]
