"""The messages between an API process and a rank. They travel as msgpack, never as pickle."""

from typing import Literal

from msgspec import Struct

from moeserve.ipc.images import Image, ImageFormat
from moeserve.ipc.kv_events import KvEvent

# "error" is the server's fault, and "invalid" the request's: its grammar cannot be followed.
FinishReason = Literal["stop", "length", "abort", "error", "invalid"]
HandoverOutcome = Literal["done", "refused", "failed"]


class Thinking(Struct, frozen=True):
    """The reply may open with reasoning, which no grammar constrains."""

    start_token_id: int
    end_token_id: int
    already_open: bool  # the prompt holds the start token
    budget: int | None = None  # the end token is forced after this many


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    """Validated by the frontend. A rank only screens them for values that would end it."""

    max_tokens: int
    seed: int = 0  # in [0, 2**63); the frontend draws one when the request has none
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0  # stop tokens are banned until this many are out
    stop_token_ids: tuple[int, ...] = ()  # EOS is among them unless the request ignores it
    logprobs: int | None = None  # alternatives to report for each generated token
    prompt_logprobs: int | None = None
    grammar: str | None = None  # in llguidance's form
    thinking: Thinking | None = None


class Ticket(Struct, frozen=True):
    """Names the pages that a prefill worker keeps for a decode worker. A client can forge one."""

    host: str
    port: int
    secret: str


class Submit(Struct, tag=True):
    """One sequence. A request with several prompts or choices becomes several of these."""

    sequence_id: int  # unique over all API processes
    api_index: int  # the API process that gets the replies
    prompt: list[int]
    sampling: SamplingParams
    priority: int = 0  # lower goes first
    cache_salt: str | None = None
    shared_prefix: int = 0  # tokens that other prompts will begin with too: a chat's system prompt and tools
    lends: bool = False  # keep the prompt's pages for a decode worker
    ticket: Ticket | None = None  # take them from a prefill worker
    images: list[Image] = []  # in order


class Abort(Struct, tag=True):
    sequence_ids: list[int]


class ResetPrefixCache(Struct, tag=True):
    pass


ToRank = Submit | Abort | ResetPrefixCache


class Logprobs(Struct, array_like=True):
    """One position, from the raw logits: before temperature, penalties and masks."""

    logprob: float
    rank: int  # 1 is the likeliest token
    top_ids: list[int]
    top_logprobs: list[float]


class Started(Struct, array_like=True):
    """Sent once, with a sequence's first token."""

    cached_tokens: int
    queue_seconds: float
    prefill_seconds: float
    prompt_logprobs: list[Logprobs] | None = None  # for prompt[1:]
    ticket: Ticket | None = None  # if it lends


class SequenceOutput(Struct, array_like=True, gc=False):
    sequence_id: int
    token_ids: list[int]  # new since the last output; a stop token is included
    finish_reason: FinishReason | None = None
    logprobs: list[Logprobs] | None = None
    started: Started | None = None
    error: str | None = None


class RankLoad(Struct):
    """A rank's state now."""

    running: int = 0
    waiting: int = 0
    tokens: int = 0  # held by running and waiting sequences
    cache_usage: float = 0.0  # 0 to 1; pages that only the prefix cache holds count as free
    prompt_tokens: int = 0  # not yet in any step


class StepStats(Struct, omit_defaults=True):
    """What one step did. It goes to one API process only, so that counters add up."""

    seconds: float = 0.0
    tokens: int = 0
    floor_seconds: float = 0.0  # what the step's bytes cost at the device's bandwidth; 0 if unknown
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0  # on the device
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: list[int] = []
    expert_imbalance: float | None = None  # the busiest rank's expert load over the mean
    expert_moves: int = 0
    host_hits: int = 0  # tokens, like prefix_hits
    peer_hits: int = 0  # pulled from a prefill worker
    handovers: dict[HandoverOutcome, int] = {}


class StepReport(Struct, tag=True):
    """One message a step; an idle rank sends an empty one as its heartbeat."""

    rank: int  # data-parallel
    outputs: list[SequenceOutput]
    load: RankLoad
    stats: StepStats | None = None
    kv_events: list[KvEvent] = []


class RankReady(Struct, tag=True):
    """The rank has loaded, checked its kernels and warmed up."""

    rank: int
    device: str
    vocab_size: int  # the output layer's, which may exceed the tokenizer's
    max_model_len: int
    max_num_seqs: int
    page_size: int
    num_pages: int
    takes_snapshots: bool = False
    image_format: ImageFormat | None = None  # None if the model reads only text
    num_host_pages: int = 0


class EngineFailed(Struct, tag=True):
    reason: str


FromRank = StepReport | RankReady | EngineFailed
