"""A runner without a model, whose cache notices any wrong, stale or unwritten row or snapshot.

Each row holds a digest of every token that a real row would depend on. A step reads its sequence's
whole context through the page table, so a row written for other tokens, or never, fails an assertion.
"""

import random
import time
from dataclasses import dataclass, field

from moeserve.ipc.protocol import Logprobs, SamplingParams
from moeserve.scheduler.plan import NULL_PAGE, NULL_SLOT, Capacity, StepResult

VOCAB_SIZE = 320
LETTERS = range(64, 90)  # a to z in a byte-level vocabulary
SMALL = {"page_size": 16, "num_pages": 4096, "num_slots": 64, "max_model_len": 4096, "max_step_tokens": 512}


def digests(tokens, start=()):
    """For each position, a digest of the tokens up to it. `start` is those already known."""
    result = list(start)
    for token in tokens[len(result) :]:
        result.append(hash((result[-1] if result else 0, token)))
    return result


def next_token(digest, choices=LETTERS):
    return choices[digest % len(choices)]


def logprobs_at(digest, token, alternatives):
    top = [token, *(other for other in range(alternatives + 1) if other != token)][:alternatives]
    best = -(digest % 997 + 1) / 1000
    return Logprobs(best, 1, top, [best - index for index in range(alternatives)])


def expected_reply(prompt, sampling, max_model_len=10**9):
    """What the fake model says without a script, worked out with no scheduler and no cache."""
    tokens, chain = list(prompt), digests(prompt)
    while len(tokens) < min(len(prompt) + sampling.max_tokens, max_model_len):
        tokens.append(next_token(chain[-1]))
        chain = digests(tokens, chain)
        if tokens[-1] in sampling.stop_token_ids:
            break
    return tokens[len(prompt) :]


@dataclass
class Slot:
    tokens: list
    prompt_len: int
    computed: int
    sampling: SamplingParams
    state: int | None  # the digest at `computed`, as a recurrent layer would hold it
    script: list | None
    chain: list = field(default_factory=list)
    pages: list = field(default_factory=list)
    drafts: list = field(default_factory=list)


class Done:
    def __init__(self, result, at, looks_ready):
        self._result, self._at, self._looks_ready = result, at, looks_ready

    def ready(self):
        return self._looks_ready and time.monotonic() >= self._at

    def result(self):
        if (left := self._at - time.monotonic()) > 0:
            time.sleep(left)
        return self._result


class FakeRunner:
    """`script(prompt)` may give the reply. With `checks` off, a step's cost ignores the context."""

    device_name = "fake"

    def __init__(self, script=None, step_seconds=0.0, vocab_size=VOCAB_SIZE, checks=True, **capacity):
        self.capacity = Capacity(**SMALL | capacity)
        self.vocab_size = vocab_size
        self.steps = 0
        self.random = random.Random(0)
        self.ready_share = 0.0  # of steps that are done before the next is planned
        self.poison = None  # a sequence that holds this token gets NaN logits
        self._script, self._step_seconds, self._checks = script, step_seconds, checks
        self._slots, self.rows, self.snapshots = {}, {}, {}
        self._plan, self._busy_until = None, 0.0

    def forward(self, plan, shape):
        assert self._plan is None, "forward twice without sampling"
        assert plan.num_tokens <= shape.max_tokens <= self.capacity.max_step_tokens
        assert plan.num_drafts == shape.num_drafts <= self.capacity.max_drafts
        assert not (shape.decode_only and plan.chunks)
        slots = plan.decode_slots + [chunk.slot for chunk in plan.chunks]
        assert len(set(slots)) == len(slots)
        for admission in plan.admissions:
            self._admit(admission)
        for grant in plan.grants:
            pages = self._slots[grant.slot].pages
            assert grant.first_index == len(pages)
            assert all(NULL_PAGE < page <= self.capacity.num_pages for page in grant.pages)
            pages += grant.pages
            reach = self.capacity.max_model_len + 2 * self.capacity.max_drafts
            assert (len(pages) - 1) * self.capacity.page_size < reach, "the page table would overflow"
        self._plan = plan
        self.steps += 1
        self._busy_until = max(self._busy_until, time.monotonic()) + self._step_seconds

    def idle(self):
        pass

    def sample(self, masks):
        plan, self._plan = self._plan, None
        result, allowed = StepResult(), self._unpack(masks)
        # Every read comes before any write: a step cannot use rows that it writes for another sequence.
        for slot in plan.decode_slots + [chunk.slot for chunk in plan.chunks]:
            self._read(self._slots[slot])
        row = 0
        for slot, bound in zip(plan.decode_slots, plan.decode_lengths, strict=True):
            state = self._slots[slot]
            assert state.computed == len(state.tokens) - 1, "a decode before the prompt was done"
            length = len(state.tokens) + plan.num_drafts
            assert length <= bound if self.capacity.max_drafts else length == bound
            self._yield(slot, state.drafts[: plan.num_drafts], allowed, row, result)
            row += 1 + plan.num_drafts
        for chunk in plan.chunks:
            self._run_chunk(chunk, allowed, row, result)
            row += chunk.samples
        return Done(result, self._busy_until, self.random.random() < self.ready_share)

    def _admit(self, admission):
        assert NULL_SLOT < admission.slot <= self.capacity.num_slots
        assert admission.num_cached < len(admission.token_ids)
        tokens = list(admission.token_ids)
        restored = None if admission.snapshot is None else self.snapshots[admission.snapshot]
        script = self._script(tokens[: admission.prompt_len]) if self._script else None
        self._slots[admission.slot] = Slot(
            tokens,
            admission.prompt_len,
            admission.num_cached,
            admission.sampling,
            restored,
            script,
            digests(tokens),
        )

    def _run_chunk(self, chunk, allowed, row, result):
        state, end = self._slots[chunk.slot], chunk.start + chunk.length
        assert chunk.start == state.computed and chunk.length > 0
        assert chunk.samples == (end == len(state.tokens))
        if chunk.scores_prompt:
            positions = range(chunk.start, min(end, state.prompt_len - 1))
            result.prompt_logprobs[chunk.slot] = [
                logprobs_at(state.chain[p], state.tokens[p + 1], state.sampling.prompt_logprobs)
                for p in positions
            ]
        if chunk.samples:
            self._yield(chunk.slot, [], allowed, row, result)
        else:
            self._write(state, end, end)
        if chunk.snapshot is not None:
            assert 0 <= chunk.snapshot < self.capacity.num_snapshots and 0 < chunk.cut <= chunk.length
            assert (chunk.start + chunk.cut) % self.capacity.page_size == 0
            self.snapshots[chunk.snapshot] = state.chain[chunk.start + chunk.cut - 1]

    def _yield(self, slot, drafts, allowed, row, result):
        state = self._slots[slot]
        first = len(state.tokens)
        for offset, draft in enumerate([*drafts, None]):
            token = self._choose(state, len(state.tokens), state.chain[-1], allowed.get(row + offset))
            state.tokens.append(token)
            state.chain.append(hash((state.chain[-1], token)))
            if token != draft:
                break
        self._write(state, len(state.tokens) - 1, first + len(drafts) + self.capacity.max_drafts)
        result.token_ids.append(state.tokens[first:])
        if (alternatives := state.sampling.logprobs) is not None:
            positions = range(first, len(state.tokens))
            result.logprobs[slot] = [
                logprobs_at(state.chain[p - 1], state.tokens[p], alternatives) for p in positions
            ]
        if self.capacity.max_drafts:
            state.drafts = self._draft(state)
            result.next_drafts.append(state.drafts)
        if self.poison is not None and self.poison in state.tokens:
            result.non_finite_slots.append(slot)

    def _choose(self, state, position, digest, allowed):
        if state.script is None:
            token = next_token(digest)
        elif position - state.prompt_len < len(state.script):
            token = state.script[position - state.prompt_len]
        else:
            token = next(iter(state.sampling.stop_token_ids), LETTERS[0])
        return token if allowed is None or token in allowed else next_token(digest, allowed)

    def _draft(self, state):
        drafts, digest = [], state.chain[-1]
        for offset in range(self.capacity.max_drafts):
            right = self._choose(state, len(state.tokens) + offset, digest, None)
            drafts.append(right if self.random.random() < 0.7 else self.random.choice(LETTERS))
            digest = hash((digest, drafts[-1]))
        return drafts

    def _place(self, state, position):
        index, offset = divmod(position, self.capacity.page_size)
        assert index < len(state.pages), f"position {position} has no page"
        return state.pages[index], offset

    def _content(self, state, position):
        return state.chain[position + self.capacity.rows_look_ahead]

    def _read(self, state):
        if self.capacity.has_slot_state:
            assert state.state == (state.chain[state.computed - 1] if state.computed else None), (
                "wrong snapshot"
            )
        for position in range(state.computed if self._checks else 0):
            found = self.rows.get(self._place(state, position))
            assert found == self._content(state, position), f"row {position} is stale or unwritten"

    def _write(self, state, end, touched):
        """Rows from `end` to `touched` are spoiled, as rejected drafts spoil them."""
        for position in range(state.computed, touched) if self._checks else ():
            self.rows[self._place(state, position)] = (
                self._content(state, position) if position < end else "draft"
            )
        state.computed, state.state = end, state.chain[end - 1]

    def _unpack(self, masks):
        if masks is None:
            return {}
        size = len(masks.bits) // len(masks.rows)
        numbers = [
            int.from_bytes(masks.bits[i * size : (i + 1) * size], "little") for i in range(len(masks.rows))
        ]
        return {
            row: [token for token, bit in enumerate(reversed(f"{number:b}")) if bit == "1"]
            for row, number in zip(masks.rows, numbers, strict=True)
        }
