"""Counts the tokens that each expert gets."""


class ExpertLoad:
    imbalance: float | None = None

    def start(self) -> None:
        """Forget the warm-up."""

    def end_step(self) -> None:
        """Every rank calls this once a step."""

    def save(self) -> None:
        """Write the recording."""
