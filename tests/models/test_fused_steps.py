"""What a step of few tokens hands to the fused kernels, with their references standing in at every size."""

import pytest
import torch

from moeserve.layers import moe
from moeserve_kernels.ops.gemm import Linear
from moeserve_kernels.ops.moe.persistent import PersistentMoe
from moeserve_kernels.ops.residual.norm import PendingNorm
from tests.support.checkpoints import forward_logprobs, load_exact, write_checkpoint
from tests.support.runners import random_prompt


# The first norm adds nothing. Neither MLA, a dense MLP, a shared expert nor Llama 4's experts take theirs.
@pytest.mark.parametrize(
    ("family", "norms_a_layer"), [("granitemoe", 2), ("llama4_text", 1), ("deepseek_v3", 0)]
)
def test_it_equals_transformers(tmp_path, monkeypatch, family, norms_a_layer):
    checkpoint, prompt, pending = write_checkpoint(tmp_path, family), random_prompt(20), []
    run = PendingNorm.run
    monkeypatch.setattr(PendingNorm, "run", lambda self: pending.append(self) or run(self))
    monkeypatch.setattr(Linear, "fused_norm_tokens", len(prompt))
    monkeypatch.setattr(PersistentMoe, "most_tokens", len(prompt))
    monkeypatch.setattr(moe, "_persistent", lambda build, spec: PersistentMoe(spec, build.target))
    loaded = load_exact(tmp_path)
    pending.clear()
    torch.testing.assert_close(
        forward_logprobs(loaded, prompt), checkpoint.logprobs(prompt), atol=1e-4, rtol=0
    )
    assert len(pending) == max(norms_a_layer * len(loaded.model.decoder.layers) - 1, 0)
