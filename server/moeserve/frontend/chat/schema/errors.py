"""Why a schema cannot be rewritten."""


class Unenforceable(ValueError):
    """No grammar that we can write holds a value to this part of a schema."""


class Budget:
    """Bounds the work on one schema. It counts steps, so that a busy host refuses nothing more."""

    def __init__(self, steps: int = 400_000) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise Unenforceable("it is too complex")

    def spend_on_text(self, text: str) -> None:
        self.spend(len(text) // 32)
