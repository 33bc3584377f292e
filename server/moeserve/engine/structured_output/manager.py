"""Follows the sequences that a grammar or a thinking budget constrains, from arrival to finish."""

from moeserve.engine.structured_output.matcher import Guide, Guides
from moeserve.ipc.protocol import SequenceOutput, Submit
from moeserve.scheduler.plan import NULL_SLOT, StepResult, TokenMasks
from moeserve.scheduler.scheduler import Scheduler, Step


class StructuredOutputManager:
    def __init__(self, guides: Guides, scheduler: Scheduler) -> None:
        self.compiling: dict[int, tuple[Submit, Guide]] = {}
        self._guides = guides
        self._scheduler = scheduler
        self._active: dict[int, Guide] = {}
        self._drafts: dict[int, list[int]] = {}

    def submit(self, request: Submit) -> None:
        """Pass a request to the scheduler: at once, or when its grammar has compiled."""
        if guide := self._guides.start(request.sampling):
            self.compiling[request.sequence_id] = (request, guide)
        else:
            self._scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        if entry := self.compiling.pop(sequence_id, None):
            request, guide = entry
            guide.cancel()
            self._scheduler.add(request)  # so that every abort is confirmed in the same way
        self._scheduler.end(sequence_id, "abort")

    def admit_compiled(self) -> None:
        for request, guide in [entry for entry in self.compiling.values() if entry[1].ready]:
            del self.compiling[request.sequence_id]
            self._active[request.sequence_id] = guide
            self._scheduler.add(request)
            if guide.error:
                self._scheduler.end(request.sequence_id, "error", guide.error)

    def note_drafts(self, step: Step, result: StepResult) -> None:
        if self._active and result.next_drafts:
            for sequence, drafts in zip(step.sampling, result.next_drafts, strict=True):
                if sequence.id in self._active:
                    self._drafts[sequence.id] = drafts

    def advance(self, outputs: list[SequenceOutput]) -> None:
        if not self._active:
            return
        for output in outputs:
            if (guide := self._active.get(output.sequence_id)) is None:
                continue
            if output.finish_reason:
                del self._active[output.sequence_id]
                self._drafts.pop(output.sequence_id, None)
                continue
            guide.advance(output.token_ids)
            if guide.error:
                self._scheduler.end(output.sequence_id, "error", guide.error)

    def masks(self, step: Step) -> TokenMasks | None:
        """For a step whose predecessor is committed."""
        if not self._active:
            return None
        wanted, row = [], 0
        for index, sequence in enumerate(step.sampling):
            num_drafts = step.plan.num_drafts if index < len(step.decoding) else 0
            if sequence.id in self._active and sequence.slot != NULL_SLOT:
                drafts = self._drafts[sequence.id][:num_drafts] if num_drafts else []
                wanted.append((self._active[sequence.id], row, drafts))
            row += 1 + num_drafts
        return self._guides.masks(wanted) if wanted else None
