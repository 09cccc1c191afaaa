"""The error that stops a benchmark."""


class WrongResult(Exception):
    """A result broke the accuracy contract, so its speed means nothing."""
