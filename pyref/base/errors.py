"""The errors that are meant for the user to read."""


class Refusal(Exception):
    """The request cannot be met. The message says why, and what the user can add."""


def one_line(error: BaseException) -> str:
    first, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
