"""A Hugging Face folder is the reference only if its weights are the ones that get used."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pyref.against.cases import hub, plan
from pyref.against.cases.builds import USUAL, Build, Request
from pyref.base.errors import Refusal


@pytest.fixture
def folder(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=30)).save_pretrained(tmp_path)
    return tmp_path


def load(folder, **fields):
    remarks = hub.Remarks()
    return hub.load(str(folder), fields, False, remarks), remarks


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def test_a_plain_folder_has_no_remark(folder):
    model, remarks = load(folder)
    assert model.is_checkpoint
    assert remarks == hub.Remarks()


def test_only_a_folder_with_no_weights_at_all_gets_random_ones(folder):
    (folder / "original").mkdir()
    (folder / "model.safetensors").rename(folder / "original" / "consolidated.00.pth")
    with pytest.raises(Refusal, match=r"does not read original.consolidated"):
        load(folder)
    (folder / "original" / "consolidated.00.pth").unlink()
    assert not load(folder)[0].is_checkpoint


def test_a_byte_order_mark_changes_nothing(folder):
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    assert load(folder)[0].module.config.hidden_size == 16


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers then refuses every pickle")
def test_a_pickled_checkpoint_loads_in_float64(folder):
    stored = load_file(folder / "model.safetensors")
    torch.save(stored, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    wide = load(folder)[0].instance(torch.float64).module
    assert torch.equal(wide.lm_head.weight, stored["lm_head.weight"].double())


def test_a_pointer_of_git_lfs_is_named(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(Refusal, match="Git LFS pointer"):
        load(folder)


def test_a_field_can_be_changed_at_any_depth(folder):
    model = load(folder, rms_norm_eps=0.5, rope_theta=77.0)[0].module
    assert model.model.norm.variance_epsilon == 0.5
    assert model.model.rotary_emb.inv_freq[2] == pytest.approx(77**-0.5)
    with pytest.raises(Refusal, match="no field"):
        load(folder, rope_tehta=77.0)


def test_a_large_design_with_no_weights_points_to_shrink(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(Refusal, match="torchparity shrink"):
        load(tmp_path)


def test_an_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(Refusal, match="adapter"):
        load(folder)


def test_layers_under_other_names_are_refused(folder):
    rewrite(folder, lambda tensors: {name.replace("q_proj", "wq"): t for name, t in tensors.items()})
    with pytest.raises(Refusal, match=r"q_proj\.weight.*wq\.weight"):
        load(folder)


def test_own_code_and_unread_tensors_are_cautions(folder):
    rewrite(folder, lambda tensors: {**tensors, "model.layers.0.self_attn.q_norm.weight": torch.ones(8)})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": "own.Model"}}))
    unread, own_code = load(folder)[1].cautions
    assert "q_norm" in unread
    assert "auto_map" in own_code


def test_an_input_that_kwargs_would_swallow_is_refused(folder):
    def settle(given):
        request = Request(load(folder)[0], None, {}, given, 0, torch.float32)
        return Build(request, "usual", USUAL).settle()

    ids, mask = torch.tensor([[3, 4, 5]]), torch.tensor([[0, 1, 1]])
    build = settle({"input_ids": ids, "attention_mask": mask})
    assert "own-inputs" in [input.name for input in plan.inputs(build, False)]
    with pytest.raises(Refusal, match="--inputs has attn_mask"):
        settle({"input_ids": ids, "attn_mask": mask})
