"""Drives the real scheduler and loop over any runner, in this process and without sockets."""

from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from moeserve.config.scheduler import SchedulerSettings
from moeserve.engine.loop import PREFILL_DELAY_POLL_SECONDS, Loop
from moeserve.engine.peers import Alone
from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.engine.structured_output.manager import StructuredOutputManager
from moeserve.ipc.protocol import Abort, SamplingParams, Submit, Ticket
from moeserve.scheduler.scheduler import Scheduler
from tests.support.graphs import counting_replays, pretend_graphs


@dataclass
class Reply:
    id: int
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    ticket: Ticket | None = None

    def take(self, output):
        assert self.finish_reason is None, "an output came after the last"
        self.token_ids += output.token_ids
        self.logprobs += output.logprobs or []
        self.finish_reason, self.error = output.finish_reason, output.error
        if output.started:
            assert self.cached_tokens is None, "started twice"
            self.ticket = output.started.ticket
            self.cached_tokens, self.prompt_logprobs = (
                output.started.cached_tokens,
                output.started.prompt_logprobs,
            )


class Offline:
    """Several of these may use one runner, one after another. Each begins with an empty prefix cache."""

    def __init__(
        self,
        runner,
        max_step_tokens=None,
        num_pages=None,
        prefix_caching=True,
        tokenizer_file=None,
        copier=None,
        worker=None,
        journal=None,
        peers=None,
        **settings,
    ):
        capacity = runner.capacity
        capacity = replace(
            capacity,
            max_step_tokens=min(max_step_tokens or capacity.max_step_tokens, capacity.max_step_tokens),
            num_pages=min(num_pages or capacity.num_pages, capacity.num_pages),
        )
        settings = SchedulerSettings(enable_prefix_caching=prefix_caching, **settings)
        self.scheduler = Scheduler(capacity, settings, 1, copier and copier.host, worker, journal)
        self.kv_events = []
        self.stats = []  # one for each step
        compiler = GrammarCompiler(tokenizer_file, runner.vocab_size) if tokenizer_file else None
        grammars = StructuredOutputManager(compiler, self.scheduler)
        draft_budget = settings.draft_token_budget or capacity.max_step_tokens
        peers = peers or Alone()
        self.loop = Loop(runner, self.scheduler, grammars, peers, self._take, 0, draft_budget, copier)
        self._open = {}
        self._ids = count()

    @property
    def busy(self):
        return bool(self._open) or self.loop.idle_seconds <= PREFILL_DELAY_POLL_SECONDS

    @property
    def preemptions(self):
        return sum(stats.preemptions for stats in self.stats)

    def submit(self, prompt, sampling, **options):
        reply = Reply(next(self._ids))
        self._open[reply.id] = reply
        self.loop.handle(Submit(reply.id, 0, list(prompt), sampling, **options))
        return reply

    def abort(self, reply):
        self.loop.handle(Abort([reply.id]))

    def preempt_all(self):
        self.loop.commit()
        for sequence in list(self.scheduler.running):
            self.scheduler.preempt(sequence)

    def generate(self, prompts, sampling, preempt_at=(), **options):
        """`preempt_at` lists the steps before which every running sequence is preempted."""
        samplings = [sampling] * len(prompts) if isinstance(sampling, SamplingParams) else sampling
        replies = [self.submit(*pair, **options) for pair in zip(prompts, samplings, strict=True)]
        self.finish(preempt_at)
        return replies

    def finish(self, preempt_at=()):
        """Step until nothing is open, and check that everything came back."""
        steps = count()
        while self.busy:
            if next(steps) in preempt_at:
                self.preempt_all()
            self.loop.step()
        cache = self.scheduler.cache
        for pool in (cache.pages, cache.snapshots, *cache.host_pools):
            assert pool.available == pool.size

    def _take(self, api_index, report):
        self.kv_events += report.kv_events
        if report.stats:
            self.stats.append(report.stats)
        for output in report.outputs:
            self._open[output.sequence_id].take(output)
            if output.finish_reason:
                del self._open[output.sequence_id]


def every_way(runner, prompt, sampling):
    """One request's reply under each kind of scheduling. The prompt must be longer than a page."""
    prompt = list(prompt)
    others = [prompt[::-1], prompt[1:4], prompt[2:] + prompt[:5]]
    replies = {
        "alone": Offline(runner).generate([prompt], sampling)[0],
        "batched": Offline(runner).generate([*others[:2], prompt, others[2]], sampling)[2],
        "chunked": Offline(runner, long_prefill_token_threshold=7).generate([prompt], sampling)[0],
    }
    warm = Offline(runner)
    unscored = replace(sampling, prompt_logprobs=None)  # a prompt that is scored takes no hit
    warm.generate([prompt], unscored)
    replies["prefix hit"] = warm.generate([prompt], unscored)[0]
    assert replies["prefix hit"].cached_tokens
    cold = Offline(runner, prefix_caching=False)
    replies["preempted"] = cold.generate([prompt], sampling, preempt_at=(2,))[0]
    assert cold.preemptions, "the reply ended before it could be preempted"
    if runner.device.type == "cpu":  # a GPU's steps were graphs all along
        query_len = 1 + runner.capacity.max_drafts
        keys = [GraphKey(5, query_len), GraphKey(5, query_len, 43), GraphKey(0, query_len, 48)]
        with pretend_graphs(runner, keys), counting_replays(runner) as replays:
            padding = Offline(runner, max_step_tokens=40)
            replies["padded"] = padding.generate([others[1], prompt, others[0]], sampling)[1]
        assert all(replays[key, "forward"] for key in keys)
    return replies
