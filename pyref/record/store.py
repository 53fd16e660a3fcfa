"""Writes the tensor files of recorded cases."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pyref.base.errors import Refusal

from . import Tensors
from .folder import Contents
from .measure import Record


@dataclasses.dataclass
class Dump:
    """All that goes into a folder."""

    source: str
    weights: Tensors = dataclasses.field(default_factory=dict)
    records: list[Record] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # reasons, by case
    notes: list[str] = dataclasses.field(default_factory=list)
    extra_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    pickled: set[str] = dataclasses.field(default_factory=set)  # the files that torch.save writes too


def write(dump: Dump, folder: Path) -> Contents:
    _save(dump.weights, folder / "weights", "weights" in dump.pickled)
    groups = list(dict.fromkeys(record.group for record in dump.records))
    for group in groups:
        records = [record for record in dump.records if record.group == group]
        _save(_tensors(records), folder / group, group in dump.pickled)
    for name, content in dump.extra_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    # Cases with stages lead their group, so that the first failure reported says where the fault is.
    listed = sorted(dump.records, key=lambda r: (groups.index(r.group), len(r.measurement.float64) == 1))
    skipped = [{"name": name, "reason": reason} for name, reason in dump.skipped.items()]
    return Contents(dump.source, [_entry(record) for record in listed], skipped, dump.notes)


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


def _tensors(records: list[Record]) -> Tensors:
    tensors: Tensors = {}
    for record in records:
        measured = record.measurement
        parts = {"inputs": record.inputs, "float32": measured.float32, "float64": measured.float64}
        for part, named in parts.items():
            tensors.update((f"{record.name}.{part}.{name}", t) for name, t in named.items())
        tensors[f"{record.name}.gaps"] = measured.gaps
    return tensors


def _save(tensors: Tensors, stem: Path, both_formats: bool) -> None:
    if both_formats:
        packed = _packed(tensors)
        try:
            torch.save(packed, stem.with_suffix(".pt"))
        except RuntimeError as error:  # its own message speaks only of positions in a stream
            raise Refusal(f"cannot write {stem.name}.pt: the disk may be full") from error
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
