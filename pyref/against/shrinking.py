"""Writes a miniature of a Hugging Face model as a folder of its own."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pyref.against.cases import hub, miniature, models
from pyref.against.cases.subject import Subject
from pyref.against.weights import pairing
from pyref.base.errors import Refusal, attempt, one_line, refusing
from pyref.record import borrowed
from pyref.subject.calling import Call
from pyref.subject.instance import Instance

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_TOKENIZERS = ("tokenizer.json", *_SENTENCEPIECE, "vocab.json", "vocab.txt")
_ADDED_TOKENS = ("special_tokens_map.json", "added_tokens.json")
_BESIDE = ("tokenizer_config.json", *_ADDED_TOKENS, "merges.txt", "chat_template.jinja")
_MOST_PARAMETERS = 29_900_000
# Quantisers take rows in blocks of this many weights.
_BLOCK = 32


def shrink(asked: Mapping[str, Any]) -> dict[str, Any]:
    name, out = asked["name"], Path(asked["out"])
    with refusing(f"cannot shrink {name}"):
        config, cls, _ = hub.described(name, {})
        vars(config).pop("auto_map", None)  # it names files that are not copied
        find = borrowed.library("transformers.utils").cached_file
        files = {
            file: path
            for file in (*_TOKENIZERS, *_BESIDE)
            if (path := find(name, file, _raise_exceptions_for_missing_entries=False))
        }
        # A tokenizer needs every row of its vocabulary.
        wish = miniature.Wish(True, bool(files.keys() & _TOKENIZERS), 16, _MOST_PARAMETERS, _BLOCK)
        model = _first_running(cls, config, wish)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".torchparity-shrink-", dir=out.parent) as aside:
            staging = Path(aside, "new")
            model.save_pretrained(staging)
            for file, path in files.items():
                shutil.copyfile(path, staging / file)
            if out.exists():
                out.rmdir()
            staging.rename(out)
    before, after = models.fields(config.get_text_config()), models.fields(model.config.get_text_config())
    return {
        "class": cls.__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "changed": {k: [before[k], v] for k, v in after.items() if type(v) is int and before.get(k, v) != v},
        "tokenizer": list(files),
    }


def _first_running(cls: Any, original: Any, wish: miniature.Wish) -> Any:
    errors = []
    for config in miniature.configs(original, cls._from_config, wish):
        if not isinstance(model := attempt(_running, cls, config), Exception):
            return model
        errors.append(f": {one_line(model.__cause__ or model)}")
    with refusing(f"its own config does not give a {cls.__name__}"), torch.device("meta"):
        cls._from_config(original)
    raise Refusal(f"no small config that was tried gives a {cls.__name__} that runs{''.join(errors[:1])}")


def _running(cls: Any, config: Any) -> Any:
    first = Instance(lambda: cls._from_config(config, dtype=torch.float32), torch.float32)
    subject = Subject(cls.__name__, lambda _: first.module, first, Call(()))
    subject.load(pairing.draw(subject, 0))
    models.Inputs(subject, {}, 0)
    return first.module
