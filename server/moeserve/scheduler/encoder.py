"""Plans the vision tower's work, and keeps the accounts of the runner's cache of encoded images.

An image's parts are paid for from the step's token budget, so a large one takes several steps. Nothing
is held between steps: older sequences are planned first, and what a step uses cannot be evicted in it.
"""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec.structs import replace

from moeserve.ipc.images import Image
from moeserve.scheduler.plan import Encode, EncoderCapacity, StepPlan

# In text tokens. Straight after the tower's work, a chunk takes up to 1.4 times as long as usual.
IMAGE_TOKEN_COST = 1.5


@dataclass(slots=True)
class _Entry:
    tokens: int
    parts: int = 0  # that have been planned


class EncoderPlanner:
    def __init__(self, capacity: EncoderCapacity, look_ahead: bool = False) -> None:
        """With `look_ahead`, the token before an image needs it too, for a draft head."""
        self._capacity, self._look_ahead = capacity, int(look_ahead)
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # least recently used first
        self._room = capacity.cache_tokens
        self._in_use: set[bytes] = set()  # by the step being planned

    def begin_step(self) -> None:
        self._in_use.clear()

    def plan(self, plan: StepPlan, images: list[Image], start: int, end: int, budget: int) -> tuple[int, int]:
        """Encode what a chunk from `start` to `end` needs. Returns its new end, and what images add."""
        cost = 0
        for image in images:
            if image.start - self._look_ahead < end and start < image.end:
                first = max(image.start - self._look_ahead, start)
                spent, ready = self._advance(plan, image, budget - cost - (first - start), first == start)
                cost += spent
                if not ready:
                    return first, cost
                room = budget - cost - (first - start)
                taken = min(min(image.end, end) - first, max(int(room / IMAGE_TOKEN_COST), 1))
                cost += int(taken * IMAGE_TOKEN_COST) - taken
                if first + taken < image.end:
                    return first + taken, cost
                end = min(end, max(start + budget - cost, image.end))
        return end, cost

    def _advance(self, plan: StepPlan, image: Image, budget: int, blocks_chunk: bool) -> tuple[int, bool]:
        entry = self._entries.get(image.key) or _Entry(image.tokens)
        last, price = (1 + self._capacity.blocks) * image.slices, self._capacity.part_cost(image)
        # A part cannot be split, so one that exceeds the budget gets a step with no other prompt's work.
        least = int(blocks_chunk and not (plan.chunks or plan.encodes))
        count = min(max(budget // price, least), last - entry.parts)
        evicted = self._make_room(image.tokens) if count and not entry.parts else []
        if evicted is None or not (count or entry.parts):
            return 0, False
        if count:
            first, end = entry.parts, entry.parts + count
            assert image.pixels is not None
            pixels = image.pixels[image.bytes_before(first) : image.bytes_before(end)]
            plan.encodes.append(Encode(replace(image, pixels=pixels), first, end, evicted))
        entry.parts += count
        self._in_use.add(image.key)
        self._entries[image.key] = entry
        self._entries.move_to_end(image.key)
        return count * price, entry.parts == last

    def _make_room(self, tokens: int) -> list[bytes] | None:
        """The images evicted, or None if this step needs too many of them."""
        evicted, room = [], self._room
        for key, entry in self._entries.items():
            if room >= tokens or key in self._in_use:
                break
            evicted.append(key)
            room += entry.tokens
        if room < tokens:
            return None
        for key in evicted:
            del self._entries[key]
        self._room = room - tokens
        return evicted
