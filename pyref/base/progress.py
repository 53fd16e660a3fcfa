"""Tells the Go side that the class still answers, so that a long examination is not taken for a hang."""

from __future__ import annotations

from typing import TextIO

# Where replies go, if anything waits for them.
replies: TextIO | None = None


def report() -> None:
    if replies:
        print("null", file=replies, flush=True)
