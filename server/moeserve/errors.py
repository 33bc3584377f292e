"""The one error that start-up shows as a sentence rather than a traceback."""


class StartupError(Exception):
    """The user can mend this: the message says what is wrong and, where it can, what would work."""
