"""A miniature is small, and has all that its original does."""

import json

import pytest
import transformers

from pyref.against import shrinking
from pyref.against.cases import miniature
from pyref.base.errors import Refusal


def shrunk(folder, config, architecture, **files):
    config.architectures = [architecture]
    config.save_pretrained(folder / "large")
    for name, text in files.items():
        (folder / "large" / f"{name}.json").write_text(text)
    made = shrinking.shrink({"name": str(folder / "large"), "out": str(folder / "small")})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "small")
    assert made["parameters"] == model.num_parameters() < 30_000_000
    return model


def test_every_kind_of_layer_and_every_count_is_kept(tmp_path):
    original = transformers.Gemma3TextConfig()
    model = shrunk(tmp_path, original, "Gemma3ForCausalLM")
    small = model.config
    assert small.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert (small.num_attention_heads, small.num_key_value_heads) == (8, 4)
    assert small.hidden_size > small.num_attention_heads * small.head_dim
    assert small.sliding_window == miniature.SHORT
    assert model.model.norm.weight.std() > 0.1, "a gain that is constant hides faults"


def test_a_tokenizer_keeps_its_vocabulary(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    original = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)
    small = shrunk(tmp_path, original, "LlamaForCausalLM", tokenizer="{}").config
    assert (small.vocab_size, small.num_attention_heads, small.num_key_value_heads) == (128256, 64, 8)
    assert json.loads((tmp_path / "small" / "tokenizer.json").read_text()) == {}


def test_a_failure_leaves_nothing(tmp_path):
    with pytest.raises(Refusal, match="no such folder"):
        shrinking.shrink({"name": str(tmp_path / "mistyped"), "out": str(tmp_path / "small")})
    assert not list(tmp_path.iterdir())


def test_widths_are_whole_blocks_of_a_quantiser(tmp_path):
    small = shrunk(tmp_path, transformers.GptOssConfig(), "GptOssForCausalLM").config
    assert small.hidden_size % 32 == small.intermediate_size % 32 == 0


def test_a_saved_infinity_is_read(tmp_path):
    small = shrunk(tmp_path, transformers.Mamba2Config(), "Mamba2ForCausalLM").config
    assert small.time_step_limit[1] == float("inf")


def test_a_model_that_was_not_stretched_is_not_made_to_look_so(tmp_path):
    small = shrunk(tmp_path, transformers.Phi3Config(), "Phi3ForCausalLM").config
    assert small.original_max_position_embeddings == small.max_position_embeddings


def test_a_config_that_builds_nothing_is_blamed(tmp_path):
    with pytest.raises(Refusal, match="its own config does not give a LlamaForCausalLM: KeyError"):
        shrunk(tmp_path, transformers.LlamaConfig(hidden_act="none"), "LlamaForCausalLM")
