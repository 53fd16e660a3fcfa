"""Puts a fixture folder in place, with a manifest that describes and checksums its files."""

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import re
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyref.base.errors import Refusal
from pyref.base.versions import versions

FORMAT = 1
MANIFEST = "manifest.json"
_GENERATOR = "torchparity dump"
_STAGING = ".torchparity-dump-"


@dataclasses.dataclass
class Contents:
    """What the manifest says of the cases."""

    source: str
    entries: list[dict[str, Any]]
    skipped: list[dict[str, Any]]  # each with its name and reason
    notes: list[str]
    cautions: list[str] = dataclasses.field(default_factory=list)


def files_owned(folder: Path) -> set[str]:
    """Returns the files that an earlier dump left in folder. A folder of other things is refused."""
    if folder.exists() and not folder.is_dir():
        raise Refusal(f"{folder} is not a folder")
    if not folder.exists() or all(entry.name.startswith(_STAGING) for entry in folder.iterdir()):
        return set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["generator"] == _GENERATOR:
            inside = folder.resolve()
            names = [name for name in manifest["files"] if inside in (inside / name).resolve().parents]
            return {MANIFEST, *names}
    raise Refusal(f"{folder} is not empty and was not made by dump: name a new or an empty folder")


def write(folder: Path, fill: Callable[[Path], Contents], seed: int) -> None:
    """Has fill write the tensors aside first, so that a failure leaves the folder as it was."""
    owned = files_owned(folder)
    replacing = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder if replacing else folder.parent) as aside:
        staging = Path(aside) / "new"
        staging.mkdir()
        names = _describe(staging, fill(staging), seed)
        if not replacing:
            staging.rename(folder)
            return
        for name in names:
            if name not in owned and os.path.lexists(folder / name):
                raise Refusal(f"{folder / name} was not made by dump, and is in the way")
        with _uninterrupted():
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(folder / name)
            for name in owned.difference(names):
                (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _describe(folder: Path, contents: Contents, seed: int) -> list[str]:
    """Writes the manifest, and returns the names of all files, with that one last."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    head = {
        "generator": _GENERATOR,
        "format": FORMAT,
        "source": contents.source,
        "seed": seed,
        "environment": environment(),
        "notes": contents.notes,
        **({"cautions": contents.cautions} if contents.cautions else {}),
        "files": {name: _checksum(folder / name) for name in names},
        "skipped": contents.skipped,
    }
    # A line for each case keeps the file small and its history readable.
    cases = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in contents.entries)
    text = json.dumps(head, indent=1).removesuffix("\n}") + f',\n "cases": [\n{cases}\n ]\n}}\n'
    (folder / MANIFEST).write_bytes(text.encode())
    return [*names, MANIFEST]


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def environment() -> dict[str, str]:
    """What made the numbers. The BLAS and the CPU's instruction set move them as much as a version does."""
    build = torch.__config__.show()
    blas = re.search(r"Math Kernel Library Version \S+|(?<=BLAS_INFO=)\w+", build)
    capability = re.search(r"CPU capability usage: (.+)", build)
    return {
        **versions(),
        "blas": blas[0].replace("Math Kernel Library Version", "MKL") if blas else "",
        "cpu": _cpu_name(),
        "cpu_capability": capability[1] if capability else "",
        "python": platform.python_version(),
        "numpy": np.__version__,
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
