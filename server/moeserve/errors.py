"""The one error that start-up shows as a sentence rather than a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self


class StartupError(Exception):
    """The user can mend this: the message says what is wrong and, where it can, what would work."""

    @classmethod
    def listing(cls, problems: Sequence[str]) -> Self:
        """All that is wrong at once, so that one more try is enough."""
        if len(problems) == 1:
            return cls(problems[0])
        return cls("\n- ".join([f"{len(problems)} things are wrong:", *problems]))


@contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Add a StartupError's message to `problems`, and go on."""
    try:
        yield
    except StartupError as error:
        problems.append(str(error))
