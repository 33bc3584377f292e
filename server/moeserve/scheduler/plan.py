"""What the scheduler and the runner tell each other. Plans are plain messages, so ranks can share them."""

from msgspec import Struct

from moeserve.ipc.images import Image, ImageFormat
from moeserve.ipc.protocol import Logprobs, SamplingParams

# Padding rows read and write these; no sequence ever owns them.
NULL_PAGE = 0
NULL_SLOT = 0
# Launching a block of the vision tower takes about as long as this many tokens, however small the image.
LEAST_PART_COST = 16


class EncoderCapacity(Struct, frozen=True):
    """The vision tower, and the cache of its results."""

    format: ImageFormat
    blocks: int
    cache_tokens: int
    linear_cost: float
    quadratic_cost: float

    def part_cost(self, image: Image) -> int:
        """One of an `Encode`'s parts, in the prompt tokens that would take as long."""
        block = image.tokens * (self.linear_cost + image.tokens * self.quadratic_cost)
        return max(round(block / image.slices), LEAST_PART_COST)


class StepCost(Struct, frozen=True):
    """How long a step of only decodes took at start-up, with its drafting."""

    num_drafts: int
    decodes: int
    seconds: float


class Capacity(Struct, frozen=True):
    """What the runner allocated. Pages and slots count from 1, snapshots from 0."""

    page_size: int
    num_pages: int
    num_slots: int
    max_model_len: int
    max_step_tokens: int
    has_slot_state: bool = False  # then a prefix hit needs a snapshot at its end, as well as pages
    num_snapshots: int = 0
    max_drafts: int = 0  # a step may touch this many positions past a sequence's last token
    draft_token_budget: int = 0  # the most decode tokens in a step that verifies drafts
    rows_look_ahead: bool = False  # cache row p depends on token p + 1, as a draft head's does
    encoder: EncoderCapacity | None = None
    overlap_tokens: int | None = None  # a step runs as two halves if some rank has this many prompt tokens
    always_drafts: bool = False  # the drafter makes `max_drafts` in every step, however few it verifies
    step_costs: tuple[StepCost, ...] = ()

    @property
    def draft_lengths(self) -> list[int]:
        """Those that steps may have. Each needs its own graphs, so they are few."""
        return sorted(
            {min(2**power - 1, self.max_drafts) for power in range(self.max_drafts.bit_length() + 1)}
        )

    @property
    def max_padded_tokens(self) -> int:
        """A graph may pad a step's decodes beside a whole budget of prompt tokens."""
        return self.max_step_tokens + min(self.num_slots * (1 + self.max_drafts), self.max_step_tokens)

    def most_decodes(self, num_drafts: int) -> int:
        tokens = min(self.max_step_tokens, self.draft_token_budget) if num_drafts else self.max_step_tokens
        return min(self.num_slots, tokens // (1 + num_drafts))


class Admission(Struct, array_like=True):
    """A sequence takes a slot, for the first time or after preemption."""

    slot: int
    token_ids: list[int]  # the prompt, and what it generated before any preemption
    prompt_len: int
    num_cached: int  # tokens that the prefix cache supplies
    sampling: SamplingParams
    snapshot: int | None = None  # restores the slot's state; without one it is cleared
    images: list[Image] = []  # in order, without their pixels


class Encode(Struct, array_like=True):
    """Some parts of the work on an image, which run before the step's forward pass.

    A part takes one of the image's slices through one stage: first the upload, and then each of the blocks.
    """

    image: Image  # with only the pixels that these parts upload
    first_part: int
    end_part: int
    evicts: list[bytes]  # the keys of images to drop first


class PageGrant(Struct, array_like=True):
    """Entries of a slot's page table, from `first_index` on."""

    slot: int
    first_index: int
    pages: list[int]


class Chunk(Struct, array_like=True):
    """A run of tokens that the host knows: part of a prompt, or of a recompute."""

    slot: int
    start: int
    length: int
    samples: bool  # it reaches the last known token, so the step yields the next
    scores_prompt: bool = False  # report the logprob of each prompt token that these positions predict
    snapshot: int | None = None  # is to hold the slot's state after the chunk's first `cut` tokens
    cut: int = 0


class StepPlan(Struct):
    admissions: list[Admission] = []
    grants: list[PageGrant] = []
    # These sequences each run their newest token and `num_drafts` drafts, which only the device knows yet.
    decode_slots: list[int] = []
    decode_lengths: list[int] = []  # context with those tokens in it: exact without drafts, else a bound
    num_drafts: int = 0
    chunks: list[Chunk] = []
    encodes: list[Encode] = []

    @property
    def num_tokens(self) -> int:
        return len(self.decode_slots) * (1 + self.num_drafts) + sum(chunk.length for chunk in self.chunks)

    @property
    def width(self) -> int:
        """Its token axis. A step that only encodes runs one token of padding."""
        return self.num_tokens or int(bool(self.encodes))

    @property
    def sampling_slots(self) -> list[int]:
        """The sequences that yield tokens, in the order of a `StepResult`."""
        return self.decode_slots + [chunk.slot for chunk in self.chunks if chunk.samples]


class TokenMasks(Struct):
    """Which tokens some of a step's sampled positions may take.

    Positions are numbered in order: 1 + num_drafts for each decode, then one for each chunk that samples.
    """

    rows: list[int]
    bits: bytes  # int32 [len(rows), ceil(vocab / 32)]; bit i % 32 of word i // 32 allows token i


class StepResult(Struct):
    token_ids: list[list[int]] = []  # for each sampling slot: accepted drafts, then one more token
    logprobs: dict[int, list[Logprobs]] = {}  # by slot, for those that asked
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # by slot, for chunks that score
    next_drafts: list[list[int]] = []  # for each sampling slot, `max_drafts` tokens; empty without drafts
    non_finite_slots: list[int] = []  # their logits held NaN or infinity
    floor_seconds: float = 0.0
    expert_imbalance: float | None = None
    expert_moves: int = 0
