"""Runs a user's PyTorch class on cases, with no adapter.

The package finds out how to build and call the class and what each parameter does, and then answers cases.
It observes and never judges: whether the class is right is decided in Go.
"""


class CannotInfer(Exception):
    """The class cannot be reviewed as it stands. The message says what the user can add."""


def one_line(error: BaseException) -> str:
    first, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
