"""Writes a fixture folder: tensor files, and a manifest that describes and checksums them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from . import CannotRecord, Tensors
from .measure import Record

FORMAT = 1
MANIFEST = "manifest.json"
_GENERATOR = "torchparity dump"
_STAGING = ".torchparity-dump-"


@dataclasses.dataclass
class Dump:
    """All that goes into a folder."""

    source: str
    weights: Tensors = dataclasses.field(default_factory=dict)
    records: list[Record] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # reasons, by case
    notes: list[str] = dataclasses.field(default_factory=list)
    extra_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    twins: set[str] = dataclasses.field(default_factory=set)  # the files that torch.save writes too


def files_owned(folder: Path) -> set[str]:
    """Returns the files that an earlier dump left in folder. A folder of other things is refused."""
    if folder.exists() and not folder.is_dir():
        raise CannotRecord(f"{folder} is not a folder")
    if not folder.exists() or all(entry.name.startswith(_STAGING) for entry in folder.iterdir()):
        return set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if manifest["generator"] == _GENERATOR:
            inside = folder.resolve()
            return {
                MANIFEST,
                *(name for name in manifest["files"] if inside in (inside / name).resolve().parents),
            }
    raise CannotRecord(f"{folder} is not empty and was not made by dump: name a new or an empty folder")


def write(dump: Dump, folder: Path, seed: int) -> None:
    """Writes everything aside first, so that a failure leaves the folder as it was."""
    owned = files_owned(folder)
    replacing = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder if replacing else folder.parent) as aside:
        staging = Path(aside) / "new"
        staging.mkdir()
        names = _write_files(dump, staging, seed)
        if not replacing:
            staging.rename(folder)
            return
        for name in names:
            if name not in owned and os.path.lexists(folder / name):
                raise CannotRecord(f"{folder / name} was not made by dump, and is in the way")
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


def _write_files(dump: Dump, folder: Path, seed: int) -> list[str]:
    """Returns the names written, with the manifest last."""
    _save(dump.weights, folder / "weights", "weights" in dump.twins)
    groups = list(dict.fromkeys(record.group for record in dump.records))
    for group in groups:
        tensors = {
            k: v for record in dump.records if record.group == group for k, v in _tensors(record).items()
        }
        _save(tensors, folder / group, group in dump.twins)
    for name, content in dump.extra_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    head = {
        "generator": _GENERATOR,
        "format": FORMAT,
        "source": dump.source,
        "seed": seed,
        "environment": environment(),
        "notes": dump.notes,
        "files": {name: _checksum(folder / name) for name in names},
        "skipped": [{"name": name, "reason": reason} for name, reason in dump.skipped.items()],
    }
    # Cases with stages lead their group, so that the first failure reported says where the fault is.
    listed = sorted(dump.records, key=lambda r: (groups.index(r.group), len(r.measurement.float64) == 1))
    # A line for each case keeps the file small and its history readable.
    cases = ",\n".join(json.dumps(_entry(record), separators=(",", ":")) for record in listed)
    text = json.dumps(head, indent=1).removesuffix("\n}") + f',\n "cases": [\n{cases}\n ]\n}}\n'
    (folder / MANIFEST).write_bytes(text.encode())
    return [*names, MANIFEST]


def _entry(record: Record) -> dict[str, Any]:
    return {
        "name": record.name,
        "group": record.group,
        "config": record.config,
        "tags": record.tags,
        "weights": record.weights,
        **({"shared": record.shared} if record.shared else {}),
        "results": list(record.measurement.float64),
    }


def _tensors(record: Record) -> Tensors:
    measured = record.measurement
    parts = {"inputs": record.inputs, "float32": measured.float32, "float64": measured.float64}
    tensors = {
        f"{record.name}.{part}.{name}": t for part, named in parts.items() for name, t in named.items()
    }
    return {**tensors, f"{record.name}.gaps": measured.gaps}


def _save(tensors: Tensors, stem: Path, both_formats: bool) -> None:
    if both_formats:
        packed = _packed(tensors)
        try:
            torch.save(packed, stem.with_suffix(".pt"))
        except RuntimeError as error:  # its own message speaks only of positions in a stream
            raise CannotRecord(f"cannot write {stem.name}.pt: the disk may be full") from error
    path = stem.with_suffix(".safetensors")
    # safetensors refuses views, and tensors that share memory.
    apart = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    save_file(apart, str(path))
    path.chmod(stem.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _packed(tensors: Tensors) -> Tensors:
    """Makes the tensors views of one storage per dtype: a .pt file spends a zip entry on each storage."""
    views = {}
    for dtype in dict.fromkeys(value.dtype for value in tensors.values()):
        alike = {name: value for name, value in tensors.items() if value.dtype == dtype}
        storage = torch.cat([value.flatten() for value in alike.values()])
        pieces = torch.split(storage, [value.numel() for value in alike.values()])
        views.update({name: piece.view(value.shape) for (name, value), piece in zip(alike.items(), pieces)})
    return {name: views[name] for name in tensors}


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def environment() -> dict[str, str]:
    """What made the numbers. The BLAS and the CPU's instruction set move them as much as a version does."""
    build = torch.__config__.show()
    blas = re.search(r"Math Kernel Library Version \S+|BLAS_INFO=\w+", build)
    capability = re.search(r"CPU capability usage: (.+)", build)
    found = {
        "torch": str(torch.__version__),
        "blas": blas[0].replace("Math Kernel Library Version", "MKL").removeprefix("BLAS_INFO=")
        if blas
        else "",
        "cpu": _cpu_name(),
        "cpu_capability": capability[1] if capability else "",
        "python": platform.python_version(),
        "numpy": np.__version__,
    }
    if "transformers" in sys.modules:
        found["transformers"] = sys.modules["transformers"].__version__
    return found


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor() or platform.machine()
