"""The error that stops a benchmark."""


class WrongResult(Exception):
    """A result was wrong, so the time that it took means nothing."""
