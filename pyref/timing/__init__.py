"""The engines that goblock is timed against. Each offers its paths through a case, and Go picks one."""

import abc
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from safetensors.numpy import load_file, save_file

# A case's config.json. A key that is absent has its default.
Config = dict[str, Any]
# NumPy arrays by PyTorch's dotted names.
Arrays = dict[str, Any]
# The file in a case's folder that PyTorch exports, for every engine that runs ONNX.
EXPORT = "model.onnx"


@dataclasses.dataclass
class Runner:
    """One path through an engine. All that can be done ahead of a call has been."""

    call: Callable[[], Any]
    # Names the arrays in what call returned.
    named: Callable[[Any], Arrays]
    # Sets the engine up for this path. Dropout acts only if the argument is true.
    mode: Callable[[bool], contextlib.AbstractContextManager[Any]] = lambda _: contextlib.nullcontext()


class Engine(abc.ABC):
    """Its public methods are what Go may call."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.runners: dict[str, Runner] = {}
        self.training = False

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def paths(self, case: Path) -> Iterator[tuple[str, Runner]]: ...

    def prepare(self, folder: str) -> list[str]:
        """Loads a case, leaves each path's answer beside it to be checked, and returns the paths' names."""
        case = Path(folder)
        self.runners, self.training = {}, read_case(case)[0]["training"]
        for name, runner in self.paths(case):
            with runner.mode(False):
                answer = runner.named(runner.call())
            save_file({key: array.copy() for key, array in answer.items()}, case / f"{name}.safetensors")
            self.runners[name] = runner
        return list(self.runners)

    def time(self, path: str, seconds: float) -> list[float]:
        """Calls a path until the seconds have passed, and returns how long each call took."""
        call, now = self.runners[path].call, time.perf_counter
        times: list[float] = []
        with self.runners[path].mode(self.training):
            end = now() + seconds
            while not times or now() < end:
                start = now()
                call()
                times.append(now() - start)
        return times


def read_case(case: Path) -> tuple[Config, Arrays, Arrays]:
    """Returns the config, the weights and the inputs."""
    weights, inputs = (load_file(case / f"{name}.safetensors") for name in ("weights", "inputs"))
    return json.loads((case / "config.json").read_text()), weights, inputs
