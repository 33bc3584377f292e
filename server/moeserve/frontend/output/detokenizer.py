"""Token ids to text, a token at a time, holding back what may not be sent yet."""

from codecs import utf_8_decode
from collections.abc import Mapping, Sequence


class Detokenizer:
    """Holds the bytes of a character until the rest of it comes."""

    def __init__(self, token_bytes: Mapping[int, bytes], hidden_ids: frozenset[int]) -> None:
        self._token_bytes = token_bytes
        self._hidden_ids = hidden_ids
        self._held = b""

    def push(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._held + self._token_bytes[token_id]
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


class StopStrings:
    """Cuts a text at the first stop string to be completed, and holds text that may be the start of one."""

    def __init__(self, stops: Sequence[str], include_match: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._first_chars = {stop[0] for stop in stops}
        self._include_match = include_match
        self._held = ""

    def push(self, text: str) -> str:
        window = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := window.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched, self._held = window[start:end], ""
            return window[: end if self._include_match else start]
        safe = self._safe_length(window)
        self._held = window[safe:]
        return window[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _safe_length(self, window: str) -> int:
        for start, char in enumerate(window):
            if char in self._first_chars:
                rest = window[start:]
                if any(stop.startswith(rest) for stop in self._stops):
                    return start
        return len(window)
