import pytest

from tests.support.checkpoints import write_checkpoint

# Wide enough for four ranks to take a scale block each, with counts that they cannot share evenly.
WIDE = {"vocab_size": 999, "intermediate_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 2}
MODELS = {
    "qwen3_moe": WIDE | {"head_dim": 128, "num_experts": 7},
    "deepseek_v3": WIDE | {"v_head_dim": 128, "num_hidden_layers": 3},
}


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return {
        f"{family} {format}": write_checkpoint(tmp_path_factory.mktemp(family), family, format, **config)
        for family, config in MODELS.items()
        for format in ("fp8", "nvfp4")
    }
