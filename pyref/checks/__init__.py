"""Compares a class with itself. That needs no reference, so both engines do it."""

from typing import Any

from pyref.checks import cache, train
from pyref.subject.runnable import Runnable


def measure(builds: list[Runnable]) -> dict[str, Any]:
    """The first build is the class as it was given. Any others have other options."""
    return {**cache.measure(builds), **train.measure(builds), "writes_input": builds[0].trial.writes_input()}
