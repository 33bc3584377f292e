"""How a rank runs the model, and how it spends its memory."""

from itertools import pairwise
from typing import Annotated, Literal

from msgspec.structs import force_setattr

from moeserve.config.section import Positive, Section, flag

# All of these mean the checkpoint's own head, of which it has at most one.
HEAD_METHODS = (
    "mtp",
    "dspark",
    "deepseek_mtp",
    "qwen3_next_mtp",
    "qwen3_5_mtp",
    "qwen4_exp_mtp",
    "glm4_moe_mtp",
)
LOOKUP_METHODS = ("ngram", "ngram_gpu")
MOST_DRAFTS = 15
DSPARK_BLOCK = 5  # that of every published head
BY_METHOD = -1
LONGEST_NGRAM = 32
LARGEST_PAGE = 4096


class DraftSettings(Section, frozen=True):
    """vLLM's `--speculative-config`."""

    method: str = "mtp"
    num_speculative_tokens: int = BY_METHOD
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    model: str | None = None  # "ngram" is an older way to name that method
    synthetic_acceptance_length: float | None = None
    synthetic_acceptance_rates: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.num_speculative_tokens == BY_METHOD:
            force_setattr(self, "num_speculative_tokens", DSPARK_BLOCK if self.method == "dspark" else 1)
        if self.model not in (None, "ngram", "[ngram]"):
            raise ValueError(
                f"a separate draft model ({self.model}) is not supported: set method to mtp, dspark or ngram"
            )
        if self.method not in HEAD_METHODS + LOOKUP_METHODS:
            raise ValueError(f"the draft method {self.method!r} is not supported: use mtp, dspark or ngram")
        if not 1 <= self.num_speculative_tokens <= MOST_DRAFTS:
            raise ValueError(f"num_speculative_tokens must be from 1 to {MOST_DRAFTS}")
        shortest, longest = self.ngram_sizes
        if not 1 <= shortest <= longest <= LONGEST_NGRAM:
            raise ValueError(
                f"prompt_lookup_min and prompt_lookup_max must be in order, from 1 to {LONGEST_NGRAM}"
            )
        self._check_synthetic()

    def _check_synthetic(self) -> None:
        length, rates = self.synthetic_acceptance_length, self.synthetic_acceptance_rates
        drafts = self.num_speculative_tokens
        if length is not None and rates is not None:
            raise ValueError("give synthetic_acceptance_length or synthetic_acceptance_rates, not both")
        if length is not None and not 1 <= length <= 1 + drafts:
            raise ValueError(f"synthetic_acceptance_length must be from 1 to {1 + drafts}")
        if rates is not None and (
            len(rates) != drafts or not all(a >= b for a, b in pairwise((1, *rates, 0)))
        ):
            raise ValueError(f"synthetic_acceptance_rates must be {drafts} rates from 1 down to 0")

    @property
    def forced_rates(self) -> tuple[float, ...] | None:
        """The share of steps that accept each position. As in vLLM, a length fills them from the first."""
        if (length := self.synthetic_acceptance_length) is None:
            return self.synthetic_acceptance_rates
        return tuple(min(max(length - 1 - n, 0), 1) for n in range(self.num_speculative_tokens))

    @property
    def uses_head(self) -> bool:
        return self.model is None and self.method in HEAD_METHODS

    @property
    def ngram_sizes(self) -> tuple[int, int]:
        """The shortest and longest match. Where only one is given, the other equals it."""
        given = [size for size in (self.prompt_lookup_min, self.prompt_lookup_max) if size is not None]
        return (given[0], given[-1]) if given else (2, 4)


class RunnerSettings(Section, frozen=True):
    device: Annotated[Literal["auto", "cuda", "cpu"], flag("`auto` takes the GPU if there is one")] = "auto"
    enforce_eager: Annotated[bool, flag("run without CUDA graphs")] = False
    deterministic: Annotated[bool, flag("make each reply independent of what shares its batch")] = False
    kernel_backend: Annotated[
        Literal["auto", "portable"], flag("`portable` uses only the kernels that every supported GPU can run")
    ] = "auto"
    moe_backend: Annotated[str, flag("force one implementation of the experts")] = "auto"
    attention_backend: Annotated[str, flag("force one implementation of attention")] = "auto"
    speculative_config: Annotated[DraftSettings | None, flag("JSON that turns drafts on")] = None
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        flag("`processed_logprobs` are taken after penalties, temperature, top-k and top-p"),
    ] = "raw_logprobs"

    @property
    def needs_draft_head(self) -> bool:
        return self.speculative_config is not None and self.speculative_config.uses_head


class CacheSettings(Section, frozen=True):
    gpu_memory_utilization: Annotated[float, flag("the share of GPU memory to use", gt=0, le=1)] = 0.92
    kv_cache_memory_bytes: Annotated[Positive | None, flag("the cache's size, in place of that share")] = None
    num_gpu_blocks_override: Annotated[Positive | None, flag("the cache's size in pages")] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], flag("the type of cached keys")] = "auto"
    block_size: Annotated[Positive | None, flag("tokens in a cache page")] = None

    def __post_init__(self) -> None:
        if (self.block_size or 0) > LARGEST_PAGE:
            raise ValueError(f"--block-size must be at most {LARGEST_PAGE}")
