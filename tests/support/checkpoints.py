"""Tiny random checkpoints in each published format, with transformers in float32 as their oracle."""

import json
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moeserve.config.model import ModelSettings
from moeserve.layers.batch import Batch
from moeserve.layers.caches import PagedPool
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import Chunks, padded_context
from tests.support.formats import FORMATS, quantize_checkpoint

__all__ = ["FORMATS", "TinyCheckpoint", "forward_logprobs", "load_exact", "write_checkpoint"]

VOCAB_SIZE = 320
COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 512,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
    },
}
FAMILIES = {
    "qwen3_moe": {
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 256,
        "moe_intermediate_size": 64,
        "num_experts": 8,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_key_value_heads": 2,
        "intermediate_size": 128,
        "num_local_experts": 8,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "deepseek_v2": DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2},
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 64, "n_shared_experts": 1, "n_group": 4, "topk_group": 2},
    "llama4_text": {
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "intermediate_size": 64,
        "intermediate_size_mlp": 128,
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "attention_chunk_size": 16,
        "floor_scale": 8,
    },
}
SPECIAL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class TinyCheckpoint:
    folder: Path
    config: object  # transformers' own
    dequantized: dict[str, torch.Tensor]  # under the names of the unquantised checkpoint

    @cached_property
    def oracle(self):
        from transformers import AutoModelForCausalLM

        with tempfile.TemporaryDirectory() as folder:
            self.config.save_pretrained(folder)
            save_file(self.dequantized, Path(folder) / "model.safetensors", {"format": "pt"})
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        return model

    @torch.no_grad()
    def logprobs(self, token_ids):
        """[tokens, vocabulary]: row i is the distribution of the token after position i."""
        return self.oracle(torch.tensor([list(token_ids)]), use_cache=False).logits[0].log_softmax(dim=-1)

    def greedy(self, token_ids, count):
        """The next `count` tokens, end-of-text ignored."""
        tokens = list(token_ids)
        for _ in range(count):
            tokens.append(int(self.logprobs(tokens)[-1].argmax()))
        return tokens[len(token_ids) :]


def write_checkpoint(folder, family="qwen3_moe", format="bf16", seed=0, **overrides):
    """`family` is a transformers model_type, and `overrides` are values for its config class."""
    folder = Path(folder)
    model = random_model(family, seed, **overrides)
    model.to(torch.float32 if format == "float32" else torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, model.config.vocab_size)
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    dequantized = {
        name: value.float() if value.is_floating_point() else value for name, value in tensors.items()
    }
    if format not in ("bf16", "float32"):
        dequantized |= quantize_checkpoint(folder, tensors, format)
    return TinyCheckpoint(folder, model.config, dequantized)


def random_model(family, seed=0, **overrides):
    """Default initialisation would hide faults, since it leaves norms at one and biases at zero."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    values = json.loads(json.dumps(COMMON | FAMILIES.get(family, {}) | overrides))  # transformers edits them
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values))
        for name, value in model.state_dict().items():
            if not value.is_floating_point():
                continue
            if value.dim() < 2:
                value.add_(torch.randn_like(value), alpha=0.2)
            elif re.search("embed_tokens|lm_head", name):
                value.normal_(std=2 * value.shape[-1] ** -0.5)
            else:  # rows of unequal size give unequal scales
                value.normal_(std=value.shape[-1] ** -0.5).mul_(0.5 + torch.rand_like(value[..., :1]))
    return model


def write_tokenizer(folder, vocab_size=VOCAB_SIZE):
    """Byte-level: the special tokens, every byte, and pairs of letters for the remaining ids."""
    letters = "etaoinshrdlucmfwypvbgkjqxz"
    words = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in letters for second in letters][: max(vocab_size - len(words), 0)]
    words += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words[:vocab_size])}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))


def load_exact(folder, device="cpu", **settings):
    """Our model in float32 with unquantised activations. `settings` are ModelSettings."""
    return load_model(ModelSettings(model=str(folder), **settings), Selector(Target.detect(device).exact()))


@torch.no_grad()
def forward_logprobs(loaded, token_ids, device="cpu"):
    """What `TinyCheckpoint.logprobs` gives, from our model run as one chunk with no engine around it."""

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    count, pages = len(token_ids), -(-len(token_ids) // loaded.page_size)
    caches = {
        pool.name: torch.zeros(
            pages + 1 if isinstance(pool, PagedPool) else 2, *pool.shape, dtype=pool.dtype, device=device
        )
        for pool in loaded.pools
    }
    batch = Batch(
        positions=ints(range(count)),
        rope_positions=ints(range(count)),
        cache_rows=ints(range(count)) + loaded.page_size,
        page_table=ints([[0] * pages, list(range(1, pages + 1))]),
        decodes=None,
        chunks=Chunks(ints([1]), ints([count]), ints([0, count]), range(count), count, padded_context(count)),
        token_ids=ints(token_ids),
        token_slots=ints([1] * count),
        history=ints([[0] * count, list(token_ids)]),
        caches=caches,
        max_rank_tokens=count,
        fixed_shapes=False,
    )
    return loaded.model.logits(hidden_states(loaded.model, batch)).log_softmax(dim=-1).cpu()


def hidden_states(model, batch):
    return model.decoder(model.embed(batch.token_ids), batch).hidden
