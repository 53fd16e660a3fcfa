"""Loads a Hugging Face model as the reference, or refuses one whose weights it would not use."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch

from pyref.against.cases.subject import Subject
from pyref.base.errors import Refusal, refusing
from pyref.record import borrowed
from pyref.subject.calling import Call
from pyref.subject.instance import Instance

_READ = ("model*.safetensors*", "pytorch_model*.bin*")
# The endings of the files that hold weights, for any runtime.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|keras|msgpack|npz|tflite|pdparams|nemo)$")


@dataclasses.dataclass
class Remarks:
    notes: list[str] = dataclasses.field(default_factory=list)
    cautions: list[str] = dataclasses.field(default_factory=list)  # a report has these at its top


def load(name: str, needs_all_weights: bool, remarks: Remarks) -> Subject:
    """Builds the class that `architectures` names. No code that comes with the model is run."""
    with refusing(f"cannot load {name}"):
        transformers = borrowed.library()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        base = transformers.MODEL_MAPPING.get(type(config), None)
        base = base[0] if isinstance(base, tuple) else base
        cls = getattr(transformers, (config.architectures or [""])[0], None) or base
        has_weights = not Path(name).is_dir() or _has_weights(Path(name), config)
        if not has_weights and needs_all_weights:
            raise Refusal("it has no weights, so nothing can have been loaded from it")
        # Grouped products take no float64.
        eager = (
            {"experts_implementation": "eager"} if int(transformers.__version__.split(".")[0]) >= 5 else {}
        )
        report: dict[str, Any] = {"missing_keys": (), "unexpected_keys": ()}

        def build(dtype: torch.dtype) -> Any:
            torch.manual_seed(0)
            if not has_weights:
                return cls._from_config(config, attn_implementation="eager", **eager)
            model, loading = cls.from_pretrained(
                name, dtype=dtype, attn_implementation="eager", output_loading_info=True, **eager
            )
            report.update(loading)
            return model

        first = Instance(lambda: build(torch.float32), torch.float32)
        if report["missing_keys"] and needs_all_weights and cls is not base:
            remarks.notes.append(
                f"The checkpoint lacks the head of {cls.__name__}, so {base.__name__} is the reference."
            )
            cls = base
            first = Instance(lambda: build(torch.float32), torch.float32)
        _remark(first.module, sorted(report["missing_keys"]), sorted(report["unexpected_keys"]), remarks)
    if getattr(config, "auto_map", None):
        remarks.cautions.append(
            f"{name} names code of its own in auto_map. That was not run: "
            f"the reference is transformers' {cls.__name__}."
        )
    return Subject(name, build, first, Call(()), is_checkpoint=has_weights)


def _has_weights(folder: Path, config: Any) -> bool:
    """False for a folder with no weights at all, which gets random ones."""
    if (folder / "adapter_config.json").exists():
        raise Refusal("it holds an adapter, which would be left out. Merge it into the model, and save that")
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
