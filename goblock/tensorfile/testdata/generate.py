"""Writes the files that tensorfile's tests read, with what PyTorch and NumPy say is in them.

    python goblock/tensorfile/testdata/generate.py goblock/tensorfile/testdata/saved

expected.json lists each file's tensors: the dtype, the shape, a digest of the bytes and a digest of the
values as float64, or else "!" and part of the reason why the tensor cannot be read.
patterns.json holds digests of whole tables of conversions.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import decimal
import enum
import functools
import hashlib
import io
import json
import sys
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file

Listing = Mapping[str, Any]  # tensors or arrays, or the reason that one cannot be read

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def raw(value: torch.Tensor) -> bytes:
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def summary(value: Any) -> str:
    if isinstance(value, str):
        return f"! {value}"
    if isinstance(value, (np.ndarray, np.number)):
        value = torch.from_numpy(np.array(value).astype(value.dtype.newbyteorder("="), order="C"))
    value = value.detach()
    real = "-" if value.is_complex() or "float4" in str(value.dtype) else digest(raw(value.double()))
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} {digest(raw(value))} {real}"


def paths(value: Any, prefix: str = "") -> dict[str, Any]:
    """Finds the tensors in plain containers."""
    if isinstance(value, (torch.Tensor, np.ndarray, np.number)):
        return {prefix.removesuffix(".") or "tensor": value}
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    elif isinstance(value, (list, tuple, collections.deque)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {}
    return {name: t for key, child in value.items() for name, t in paths(child, f"{prefix}{key}.").items()}


@dataclasses.dataclass
class Folder:
    root: Path
    expected: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)

    def expect(self, name: str, listing: Listing) -> Path:
        self.expected[name] = {key: summary(value) for key, value in listing.items()}
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        return self.root / name

    def pickle(
        self, stem: str, value: Any, listing: Listing | None = None, protocol: int = 2, legacy: bool = False
    ) -> None:
        path = self.expect(f"{stem}.pt", paths(value) if listing is None else listing)
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


class Phase(enum.Enum):
    TRAIN = 1


class Slotted:
    __slots__ = ("average",)

    def __init__(self, average: torch.Tensor) -> None:
        self.average = average


class Tagged(torch.Tensor):
    pass


class Calls:
    """Would make a folder, if a loader ran what a pickle names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.mkdir, (Path("made-by-a-pickle"),)


class Tied(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(5, 2)
        self.head = torch.nn.Linear(2, 5, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = torch.nn.ModuleList([torch.nn.BatchNorm1d(2)] * 2)
        self.register_buffer("scratch", torch.ones(2), persistent=False)


def small() -> dict[str, torch.Tensor]:
    return torch.nn.Linear(3, 2).state_dict()


def every_dtype() -> dict[str, torch.Tensor]:
    values = torch.tensor([[-2.7, -0.0, 6e-8], [1 / 3, 448, 6e4]], dtype=torch.float64)
    tensors = {
        name: values.to(getattr(torch, name))
        for name in ("float16", "bfloat16", "float32", "float64", "bool")
    }
    for name in INTEGERS:
        info = torch.iinfo(getattr(torch, name))
        tensors[name] = torch.tensor([info.min, 1, info.max], dtype=getattr(torch, name))
    tensors["float8"] = values[0].to(torch.float8_e4m3fn)
    tensors["complex64"] = torch.randn(2, dtype=torch.complex64)
    return {**tensors, "scalar": torch.tensor(2.5), "empty": torch.zeros(3, 0)}


def views() -> dict[str, torch.Tensor]:
    base = torch.randn(4, 5, 6)
    return {
        "base": base,
        "tied": base.detach(),
        "row": base[2],
        "element": base[1, 2, 3],
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, :, ::3],
        "column": base[:, 1:2, 4],
        "diagonal": base[0].diagonal(),
        "windows": base.flatten()[:9].unfold(0, 4, 1),
        "broadcast": torch.arange(3)[:, None].expand(2, 3, 4),
        "channels_last": torch.randn(1, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    }


def write_checkpoints(out: Folder) -> None:
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "arguments": argparse.Namespace(
            rate=decimal.Decimal("0.1"), phase=Phase.TRAIN, where=torch.device("cpu")
        ),
        "others": [
            functools.partial(max, 1),
            range(3),
            1j,
            2**80,
            10**700,
            -(2**40),
            bytearray(b"x"),
            Calls(),
        ],
        "keys": [
            {b"bytes", 0},
            frozenset([b"a"]),
            collections.OrderedDict({b"key": None, (1, 2): torch.Size([2])}),
        ],
        "numpy": [
            np.zeros(2100),
            np.float32(1),
            np.dtype("u2"),
        ],  # the array is longer than any text that is kept
        "history": collections.defaultdict(collections.OrderedDict, {"é 层": {7: torch.ones(1)}}),
    }
    out.pickle("checkpoint", checkpoint)
    out.pickle("checkpoint-legacy-5", checkpoint, protocol=5, legacy=True)
    del checkpoint["numpy"]
    for protocol in (3, 4, 5):
        out.pickle(f"checkpoint-{protocol}", checkpoint, protocol=protocol)
    for protocol in (2, 3, 4):
        out.pickle(f"checkpoint-legacy-{protocol}", checkpoint, protocol=protocol, legacy=True)


def write_containers(out: Folder) -> None:
    a, b = torch.randn(2), torch.randn(3)
    out.pickle("bare", a)
    out.pickle("sequences", [a, (b, [a + 1]), Pair(b, a), collections.deque([b])])
    out.pickle("keys", {7: a, 0.5: b, ("x", 1): a, None: b}, {"7": a, "0.5": b, "x.1": a, "3": b})
    out.pickle("same-path", {"a.b": a, "a": {"b": b}}, {"a.b": a, "a.b#2": b})
    state = small()
    out.pickle("shared-dict", {"model": state, "average": state})
    objects = {
        "space": argparse.Namespace(w=a),
        "slots": Slotted(b),
        "call": torch.nn.utils.rnn.PackedSequence(a, torch.tensor([2])),
    }
    out.pickle(
        "objects", objects, {"space.w": a, "slots.average": b, "call.0": a, "call.1": torch.tensor([2])}
    )
    noted = torch.nn.Parameter(b.clone())
    vars(noted)["note"] = "has attributes"
    out.pickle(
        "subclasses", {"parameter": torch.nn.Parameter(a), "noted": noted, "tagged": a.as_subclass(Tagged)}
    )
    out.pickle("storage", {"bytes": a.untyped_storage()}, {"bytes": a.view(torch.uint8)})

    # Every node points at every other, so the paths to the tensor are beyond counting.
    nodes: list[list[Any]] = [[] for _ in range(30)]
    for node in nodes:
        node.extend(nodes)
    cyclic = {"weight": a, "nodes": nodes}
    nodes[-1].append(cyclic)
    out.pickle("cyclic", cyclic, {"weight": a})


def write_modules(out: Folder) -> None:
    tied = Tied()
    out.pickle("module", tied)
    out.pickle("module-4", {"model": tied}, protocol=4)
    # These formats keep each class's source and where it lay, which do not belong in a repository.
    with mock.patch.object(torch.serialization, "get_source_lines_and_file", lambda _: (["pass"], 1, "a.py")):
        out.pickle("module-legacy", tied, legacy=True)
    linear = torch.nn.Sequential(torch.nn.Linear(3, 2, bias=False)).eval()
    out.pickle("module-traced", torch.fx.symbolic_trace(torch.nn.Linear(3, 2)))
    scripted = torch.jit.script(linear)
    save_script(scripted, out.expect("script.pt", linear.state_dict()))
    frozen = torch.jit.freeze(scripted, optimize_numerics=False)
    save_script(frozen, out.expect("script-frozen.pt", {"constants.0": linear.state_dict()["0.weight"]}))


def save_script(module: Any, path: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(module.save_to_buffer())) as saved, zipfile.ZipFile(path, "w") as kept:
        for entry in saved.infolist():
            kept.writestr(entry, b"" if "/code/" in entry.filename else saved.read(entry))


def write_layouts(out: Folder) -> None:
    out.pickle("dtypes", every_dtype())
    out.pickle("dtypes-legacy", every_dtype(), legacy=True)
    viewed = views()
    out.pickle("views", viewed)
    out.pickle("views-legacy", viewed, legacy=True)
    with mock.patch.object(torch.serialization, "location_tag", lambda _: "cuda:3"):
        out.pickle("gpu", small())
    torch.serialization.set_crc32_options(False)
    out.pickle("no-checksums", small())
    torch.serialization.set_crc32_options(True)

    with (
        zipfile.ZipFile(out.root / "views.pt") as saved,
        zipfile.ZipFile(out.expect("zip64-deflated.pt", viewed), "w", zipfile.ZIP_DEFLATED) as again,
    ):
        again.writestr("__MACOSX/data.pkl", b"left by an archive tool")
        for name in saved.namelist():
            with again.open(f"unpacked/{name}", "w", force_zip64=True) as entry:
                entry.write(saved.read(name))

    # What a big-endian machine writes. PyTorch itself then says what it holds.
    path = out.root / "big-endian.pt"
    swapped = torch.from_numpy(torch.randn(2, 3).numpy().byteswap())
    with mock.patch.object(sys, "byteorder", "big"):
        torch.save({"plain": swapped, "turned": swapped.t()}, path)
    out.expect(path.name, torch.load(path))


def write_exotic(out: Folder) -> None:
    matrix = torch.randn(3, 4).relu()
    scales, zeros = torch.rand(4, dtype=torch.float64) / 9, torch.tensor([0, 3, -2, 1])
    sparse = {
        "coo": matrix.to_sparse(),
        "hybrid": matrix.half().to_sparse(1),
        "repeated": torch.sparse_coo_tensor(torch.tensor([[1, 0, 1]]), torch.randn(3), (3,)),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
    }
    quantised = {
        "per_tensor": torch.quantize_per_tensor(matrix, 0.013, 7, torch.quint8),
        "per_channel": torch.quantize_per_channel(matrix, scales, zeros, 1, torch.qint8),
    }
    unreadable = {
        "meta": (torch.empty(2, 3, device="meta"), "meta device"),
        "blocks": (matrix.to_sparse_bsr((1, 2)), "sparse_bsr"),
        "conjugated": (torch.randn(2, dtype=torch.complex64).conj(), "resolve_conj"),
        "nested": (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "_rebuild_nested_tensor"),
        "vast": (torch.ones(1).expand(10**6, 10**6), "over the limit"),
    }
    plain = {"plain": matrix, "complex128": torch.randn(2, dtype=torch.complex128)}
    out.pickle(
        "exotic",
        {**plain, **sparse, **quantised, **{name: value for name, (value, _) in unreadable.items()}},
        {
            **plain,
            **{name: value.to_dense() for name, value in sparse.items()},
            **{name: value.dequantize() for name, value in quantised.items()},
            **{name: reason for name, (_, reason) in unreadable.items()},
        },
    )


def write_safetensors_and_shards(out: Folder) -> None:
    tensors = every_dtype() | {'a "quoted"\n名前': torch.ones(1)}
    save_file(tensors, out.expect("dtypes.safetensors", tensors), {"note": "kept"})
    parts = [{f"layers.{i}.{name}": t for name, t in small().items()} for i in range(2)]
    for folder, stem, suffix in (("shards", "model", "safetensors"), ("shards-bin", "pytorch_model", "bin")):
        owners: dict[str, str] = {}
        for number, part in enumerate(parts, 1):
            path = out.expect(f"{folder}/{stem}-{number:05}-of-00002.{suffix}", part)
            if suffix == "bin":
                torch.save(part, path)
            else:
                save_file(part, path)
            owners |= dict.fromkeys(part, path.name)
        out.expect(f"{folder}/{stem}.{suffix}.index.json", parts[0] | parts[1]).write_text(
            json.dumps({"weight_map": owners})
        )
        out.expect(folder, parts[0] | parts[1])


def write_numpy(out: Folder) -> None:
    cube = torch.randn(2, 3, 4).numpy()
    arrays: dict[str, Any] = {
        "plain": cube,
        "fortran": np.asfortranarray(cube),
        "big_endian": cube.astype(">f8"),
        "both": np.asfortranarray((cube * 99).astype(">i2")),
        "complex": (cube[0, 0] + 1j).astype(">c8"),
        "nested/name": cube > 0,
        "scalar": np.array(0.1, dtype=np.float16),
        "empty": np.zeros((0, 2), dtype=np.uint8),
    }
    np.save(out.expect("fortran.npy", {"tensor": arrays["both"]}), arrays["both"])
    with out.expect("version-3.npy", {"tensor": cube}).open("wb") as file:
        np.lib.format.write_array(file, cube, version=(3, 0))
    np.savez(out.expect("arrays.npz", arrays), **arrays)
    others: dict[str, Any] = {
        "object": np.array(Calls()),
        "text": np.array(["a"]),
        "record": np.zeros(1, [("shape", "f4")]),
    }
    reasons = {"object": "|O", "text": "<U1", "record": "structured"}
    np.savez_compressed(out.expect("compressed.npz", arrays | reasons), **arrays, **others)


class Scaled(torch.nn.Linear):
    def __init__(self) -> None:
        super().__init__(2, 2)
        self._extra_state = {"scale": torch.rand(2)}
        self.aliases = [self.weight, self]
        vars(self.bias)["step"] = torch.rand(1)

    def get_extra_state(self) -> Any:
        return self._extra_state


def write_data_beside_tensors(out: Folder) -> None:
    cube = np.random.default_rng(0).normal(size=(2, 3, 4))
    arrays: dict[str, Any] = {
        **{code: (cube * 99).astype(code) for code in ("?", "i1", "u2", ">i4", "f2", ">f4", "f8", "c8")},
        "fortran": np.asfortranarray(cube),
        "permuted": cube.transpose(1, 2, 0),
        "stepped": cube[:, ::2],
        "long": np.asfortranarray(np.arange(16400).astype("u1").reshape(2, -1)),
        "empty": np.zeros((0, 2)),
        "bare": np.array(2.5),
        "number": np.float64(0.25),
        "matrix": np.matrix(cube[0]),
    }
    others = {"text": np.array(["a"]), "masked": np.ma.array([1.0]), "buffer": io.BytesIO(b"\0\xff")}
    listing = {"text": "U1", "masked": "masked array", "buffer": np.array([0, 255], "u1")}
    for protocol, legacy in ((2, False), (3, True), (5, False)):
        value = {**arrays, **others, "name": np.str_("passed over")}
        out.pickle(f"numpy-{protocol}", value, arrays | listing, protocol, legacy)

    scaled = Scaled()
    out.pickle("module-extra", scaled, paths(scaled) | {"bias.step": vars(scaled.bias)["step"]})
    key, value = torch.rand(1), torch.rand(2)
    listing = {"by.0": value, "by.key0": key, "set": "set of tensors"}
    out.pickle("keyed", {"by": {key: value}, "set": {torch.rand(1)}}, listing, protocol=4)
    sparse = {"point": torch.tensor(2.5).to_sparse(), "none": torch.tensor(0.0).to_sparse()}
    out.pickle("sparse-0d", sparse, {name: t.to_dense() for name, t in sparse.items()})
    pairs = {"pairs": torch.arange(6).byte().view(2, 3).view(torch.float4_e2m1fn_x2)}
    out.pickle("float4", pairs)
    save_file(pairs, out.expect("float4.safetensors", pairs))


def patterns() -> dict[str, str]:
    """Every bit pattern of the narrow floats, widened; and float32s on and beside each tie, narrowed."""

    def of(values: torch.Tensor) -> str:
        return digest(raw(torch.where(values.isnan(), torch.nan, values)))  # payloads depend on the processor

    tables = {name: of(torch.arange(256).byte().view(getattr(torch, name)).float()) for name in FLOAT8}
    lows = torch.tensor([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    singles = (torch.arange(1 << 16)[:, None] << 16 | lows).int().view(torch.float32)
    for name in ("float16", "bfloat16"):
        tables[name] = of(torch.arange(1 << 16).short().view(getattr(torch, name)).float())
        tables[f"float32 to {name}"] = of(singles.to(getattr(torch, name)).float())
    return tables


def main() -> None:
    warnings.simplefilter("ignore")  # PyTorch warns of most things that are saved here on purpose
    torch.manual_seed(0)
    out = Folder(Path(sys.argv[1]))
    for write in (
        write_checkpoints,
        write_containers,
        write_modules,
        write_layouts,
        write_exotic,
        write_safetensors_and_shards,
        write_numpy,
        write_data_beside_tensors,
    ):
        write(out)
    for name, content in (("expected.json", out.expected), ("patterns.json", patterns())):
        (out.root / name).write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
