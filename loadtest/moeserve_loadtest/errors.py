"""The errors that are shown as a sentence rather than a traceback."""


class BenchError(Exception):
    """The user can mend this: the message says what is wrong and, where it can, what would work."""


class NotReadyError(BenchError):
    """The server does not answer, or is still loading."""
