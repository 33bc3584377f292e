"""The part of a weight that one rank takes."""

from dataclasses import dataclass

from moeserve.errors import StartupError


class SplitBlockError(StartupError):
    """A rank's share of a weight's inputs would end inside a group that shares one scale."""


@dataclass(frozen=True)
class Cut:
    whole: tuple[int, int]  # outputs, inputs
    rows: range
    columns: range

    @classmethod
    def of(cls, whole: tuple[int, int], rows: slice, columns: slice) -> "Cut":
        return cls(whole, range(whole[0])[rows], range(whole[1])[columns])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def column_groups(self, size: int, module: str) -> range:
        """Which groups of `size` inputs it covers. Only the weight's own last group may be partial."""
        start, stop = self.columns.start, self.columns.stop
        if start % size or (stop % size and stop != self.whole[1]):
            raise SplitBlockError(
                f"Cutting the {self.whole[1]} inputs of {module} into shares of {len(self.columns)} "
                f"would split its scale blocks of {size}."
            )
        return range(start // size, -(-stop // size))
