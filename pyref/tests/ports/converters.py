"""Which families each runtime has, and how it converts a Hugging Face folder."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import designs


def _source(package, path):
    """Importing a runtime is slow, so its lists are read from its source."""
    return Path(importlib.util.find_spec(package).origin).parent / path


def _llama_converter():
    source = Path(os.environ["LLAMA_CPP"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    return importlib.import_module("conversion")


def _of_mlx_lm():
    from mlx_lm.utils import MODEL_REMAPPING

    return {path.stem for path in _source("mlx_lm", "models").glob("*.py")} | MODEL_REMAPPING.keys()


def _of_ctranslate2():
    loaders = re.findall(r'loader\("(\w+)"', _source("ctranslate2", "converters/transformers.py").read_text())
    return {kind for kind, name in designs.auto.CONFIG_MAPPING_NAMES.items() if name in loaders}


def _of_keras_hub():
    loader = _source("keras_hub", "src/utils/transformers/preset_loader.py").read_text()
    return set(re.findall(r'"(\w+)"', loader))


def _of_llama_cpp():
    known = _llama_converter().TEXT_MODEL_MAP
    return {kind for kind, name in designs.auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if name in known}


def _to_ctranslate2(folder):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(str(folder)).convert(str(folder / "ctranslate2"))


def _to_gguf(folder):
    conversion = _llama_converter()
    import gguf

    hparams = conversion.ModelBase.load_hparams(folder, False)
    cls = conversion.get_model_class(conversion.get_model_architecture(hparams, conversion.ModelType.TEXT))
    converter = cls(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf")

    def set_vocab():  # it knows only published tokenizers
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(hparams.get("text_config", hparams)["vocab_size"])

    converter.set_vocab = set_vocab
    converter.write()


FAMILIES = {
    "mlx-lm": _of_mlx_lm,
    "ctranslate2": _of_ctranslate2,
    "keras-hub": _of_keras_hub,
    "llama.cpp": _of_llama_cpp,
}
CONVERT = {"ctranslate2": _to_ctranslate2, "llama.cpp": _to_gguf}
