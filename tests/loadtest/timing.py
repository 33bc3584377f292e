import functools

ATTEMPTS = 4


def retried(test):
    """For tests of real delays. A busy machine can spoil one attempt, but a wrong formula spoils them all."""

    @functools.wraps(test)
    def attempts(*args, **kwargs):
        for _ in range(ATTEMPTS - 1):
            try:
                return test(*args, **kwargs)
            except AssertionError:
                continue
        return test(*args, **kwargs)

    return attempts
