"""What becomes of an exception. Code that is not ours can raise anything, and it is caught here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

Result = TypeVar("Result")


class Refusal(Exception):
    """The request cannot be met. The message says why, and what the user can add."""


def one_line(error: BaseException) -> str:
    first, *_ = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__


def attempt(call: Callable[..., Result], *arguments: Any) -> Result | Exception:
    """Returns the result, or the exception for the caller to report."""
    try:
        return call(*arguments)
    except Exception as error:  # it is handed on, and not dropped
        return error


def guess(call: Callable[..., Result], *arguments: Any) -> Result | None:
    """Tries something that we made up, such as a form of mask or an edit. One that raises was a wrong guess.

    No case is run through this, so what it drops cannot reach a verdict as a pass.
    """
    result = attempt(call, *arguments)
    return None if isinstance(result, Exception) else result


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Ends the request with a message if the block raises."""
    try:
        yield
    except (Exception, SystemExit) as error:  # a hub client, a reader or an import has classes of its own
        raise Refusal(f"{what}: {error if isinstance(error, Refusal) else one_line(error)}") from error
