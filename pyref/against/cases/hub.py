"""Loads a Hugging Face model as the reference, or refuses one whose weights it would not use."""

import contextlib
import copy
import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pyref.against.cases import stored
from pyref.against.cases.subject import Subject
from pyref.base import versions
from pyref.base.errors import Refusal, refusing
from pyref.record import borrowed
from pyref.subject import signatures
from pyref.subject.calling import Call
from pyref.subject.instance import Instance

_MOST_DRAWN = 200_000_000
_READ = ("model*.safetensors*", "pytorch_model*.bin*")
# The endings of the files that hold weights, for any runtime.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|keras|msgpack|npz|tflite|pdparams|nemo)$")


@dataclasses.dataclass
class Remarks:
    notes: list[str] = dataclasses.field(default_factory=list)
    cautions: list[str] = dataclasses.field(default_factory=list)  # a report has these at its top


def described(name: str, fields: Mapping[str, Any]) -> tuple[Any, Any, Any]:
    """A model's config, the class that its `architectures` names, and the class with no head."""
    transformers = borrowed.library()
    versions.require_of_transformers(transformers.__version__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if Path(name).is_dir():
        saved = json.loads(_checked(Path(name)).read_bytes(), object_hook=_with_infinity)
        if (kind := saved.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise Refusal(f"transformers {transformers.__version__} has no model_type {kind!r}")
        config = transformers.CONFIG_MAPPING[kind].from_dict(saved)
    elif name.startswith((".", "/", "~")) or Path(name).exists() or name.count("/") > 1:
        raise Refusal("there is no such folder")
    else:
        with refusing("there is no such folder, and the hub did not give it"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    outer = {key: value for key, value in fields.items() if key in config.to_dict()}
    config = type(config).from_dict({**config.to_dict(), **outer}) if outer else config
    for field in fields.keys() - outer.keys() - signatures.set_inner_fields(config, fields):
        raise Refusal(f"--against-set {field}: its config has no field of that name")
    base = transformers.MODEL_MAPPING.get(type(config), None)
    base = base[0] if isinstance(base, tuple) else base
    return config, getattr(transformers, (config.architectures or [""])[0], None) or base, base


def load(name: str, fields: Mapping[str, Any], needs_all_weights: bool, remarks: Remarks) -> Subject:
    """No code that comes with the model is run."""
    with refusing(f"cannot load {name}"):
        config, cls, base = described(name, fields)
        has_weights = not Path(name).is_dir() or _has_weights(Path(name), config)
        if not has_weights and needs_all_weights:
            raise Refusal("it has no weights, so nothing can have been loaded from it")
        if not has_weights:
            with torch.device("meta"):
                count = sum(p.numel() for p in cls._from_config(copy.deepcopy(config)).parameters())
            if count > _MOST_DRAWN:
                raise Refusal(
                    f"it has no weights, and {count:,} are too many to draw. "
                    f"`torchparity shrink hf:{name} DIR` writes a small model of the same design"
                )
        report: dict[str, Any] = {"missing_keys": (), "unexpected_keys": ()}

        def build(dtype: torch.dtype) -> Any:
            torch.manual_seed(0)
            if not has_weights:
                return cls._from_config(config, attn_implementation="eager")
            with stored.unwidened() if dtype.itemsize > 2 else contextlib.nullcontext():
                model, loading = cls.from_pretrained(
                    name,
                    config=copy.deepcopy(config),
                    dtype=dtype,
                    attn_implementation="eager",
                    output_loading_info=True,
                )
            report.update(loading)
            return model

        first = Instance(lambda: build(torch.float32), torch.float32)
        if report["missing_keys"] and needs_all_weights and cls is not base:
            note = f"The checkpoint lacks the head of {cls.__name__}, so {base.__name__} is the reference."
            remarks.notes.append(note)
            cls = base
            first = Instance(lambda: build(torch.float32), torch.float32)
        _remark(first.module, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]), remarks)
    if getattr(config, "auto_map", None):
        remarks.cautions.append(
            f"{name} names code of its own in auto_map. That was not run: "
            f"the reference is transformers' {cls.__name__}."
        )
    return Subject(name, build, first, Call(()), is_checkpoint=has_weights)


def _with_infinity(record: dict[str, Any]) -> Any:
    """transformers saves a number that JSON lacks as a record."""
    return float(record["__float__"]) if "__float__" in record else record


def _checked(folder: Path) -> Path:
    """A folder's config.json, unless the folder is plainly not what it seems."""
    if (folder / "adapter_config.json").exists():
        raise Refusal("it holds an adapter, which would be left out. Merge it into the model, and save that")
    if not (folder / "config.json").exists():
        raise Refusal("the folder has no config.json")
    for path in (path for pattern in ("config.json", *_READ) for path in sorted(folder.glob(pattern))):
        if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise Refusal(f"{path.name} is a Git LFS pointer, and not the file itself. Run git lfs pull")
    return folder / "config.json"


def _has_weights(folder: Path, config: Any) -> bool:
    """False for a folder with no weights at all, which gets random ones."""
    if getattr(config, "transformers_weights", None) or any(any(folder.glob(pattern)) for pattern in _READ):
        return True
    files = (path for pattern in ("*", "*/*") for path in sorted(folder.glob(pattern)))
    if other := next((path for path in files if _WEIGHTS.search(path.name)), None):
        raise Refusal(
            f"transformers does not read {other.relative_to(folder)}, and the folder has no other weights. "
            "Convert it or, for random weights, name a folder with only config.json"
        )
    return False


def _remark(model: Any, missing: list[str], unread: list[str], remarks: Remarks) -> None:
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    if lacked := [key for key in missing if key.startswith(body) and re.search(r"\.\d+\.", key)]:
        others = f". It has {len(unread)} others, such as {unread[0]}" if unread else ""
        raise Refusal(
            f"the checkpoint lacks {len(lacked)} weights of the layers, such as {lacked[0]}{others}"
        )
    if missing:
        remarks.notes.append(
            f"The checkpoint lacks {len(missing)} weights, such as {missing[0]}. They were drawn at random."
        )
    if unread:
        remarks.cautions.append(
            f"{type(model).__name__} does not read {len(unread)} stored tensors, such as {unread[0]}."
        )
