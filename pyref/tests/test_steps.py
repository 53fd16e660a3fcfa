"""A port's steps are judged on its own inputs. Each port here is transformers' own model, with one slip."""

import pytest
import torch
import transformers
from torch import nn

from pyref.against.cases import models
from pyref.against.cases.inputs import Input
from pyref.against.cases.subject import Subject
from pyref.against.comparison import Comparison
from pyref.against.steps import replay
from pyref.against.trace.parts import layers_of
from pyref.base import tensorfile
from pyref.subject.calling import Call
from pyref.subject.instance import Instance

MARGINS = {"float32": 32, "float16": 4, "bfloat16": 4, "8 bits": 2.5, "4 bits": 2.5}
SIZES = {
    **{"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"vocab_size": 50, "num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": 0},
}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 4}
MODULES = ("norm", "_proj", "mlp", ".0", ".1")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}


class Review:
    def __init__(self, folder, family, fields=None, misread=None, alter=None, shown=MODULES):
        torch.manual_seed(0)
        configs = (
            transformers.AutoConfig.for_model(family, **{**SIZES, **(fields or {}), **more})
            for more in ({}, misread or {})
        )
        original, port = (
            transformers.AutoModelForCausalLM.from_config(c, attn_implementation="eager").eval()
            for c in configs
        )
        port.load_state_dict(original.state_dict())
        original.save_pretrained(folder / "model")
        self.trace = {"input_ids": torch.randint(1, 50, (1, 40))}
        for name, module in port.named_modules():
            if name.endswith(shown):
                module.register_forward_hook(
                    lambda _, __, result, name=name: self.trace.update({name: result})
                )
        with torch.no_grad():
            if alter:
                alter(port)
            self.trace["output"] = port(self.trace["input_ids"]).logits
        self.folder, self.path, model = folder, folder / "trace.safetensors", str(folder / "model")
        tensorfile.save(self.path, self.trace)
        asked = {
            "candidate": None,
            "settings": {},
            "own_weights": True,
            "weights": "",
            "seed": 0,
            "is_trace": True,
        }
        against = {"hub": model, "name": model, "class": None}
        self.comparison = Comparison({**asked, "against": against, "inputs": str(self.path)})
        recording = {"sizes": None, "loaded": "", "has_steps": False, "has_weights": False}
        self.comparison.record({**recording, "out": str(folder / "cases")})

    def steps(self):
        return self.comparison.follow({"shown": [("own-inputs", self.path)], "margins": MARGINS})["followed"][
            "own-inputs"
        ]

    def causes_of_output(self):
        wrong = {
            "id": "output",
            "name": "own-inputs",
            "dtype": "float32",
            "result": "output",
            "threshold": 1e-4,
        }
        asked = {
            "wrong": [wrong],
            "right": [],
            "suspects": [],
            "answers": self.path,
            "out": self.folder / "edited",
        }
        return [(cause["id"], cause.get("what")) for cause in self.comparison.explain(asked)["causes"]]


def damage_experts(port):
    weight = port.model.layers[1].mlp.experts.down_proj
    weight += 0.03 * torch.randn_like(weight)


def test_a_fault_in_the_experts_shows_there_and_nowhere_else(tmp_path):
    review = Review(tmp_path, "mixtral", alter=damage_experts)
    steps = review.steps()
    assert {step["tensor"] for step in steps} == review.trace.keys() - {"input_ids"}
    assert [step["tensor"] for step in steps if step["error"] > 1e-4] == ["model.layers.1.mlp"]


def test_many_experts_do_not_make_every_token_a_tie(tmp_path):
    fields = {**EXPERTS, "num_experts": 256, "num_experts_per_tok": 32}
    steps = Review(tmp_path, "qwen3_moe", fields, alter=damage_experts).steps()
    assert [step["tensor"] for step in steps if step["error"] > 1e-2] == ["model.layers.1.mlp"]


def cap_logits(port):
    port.lm_head.register_forward_hook(lambda _, __, logits: 30 * (logits / 30).tanh())


def rope(**fields):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **fields}}


@pytest.mark.parametrize(
    ("family", "fields", "misread", "alter", "words"),
    [
        ("qwen2", {"rope_parameters": YARN}, rope(), None, "rope-scaling `rope_type` were ignored"),
        (
            "glm",
            {"head_dim": 16},
            rope(partial_rotary_factor=1.0),
            None,
            "rope-width `partial_rotary_factor` were ignored",
        ),
        (
            "olmo",
            {"clip_qkv": 8.0},
            rope(rope_theta=5e5),
            None,
            "rope-base the base of the frequencies were 500000",
        ),
        (
            "qwen3_moe",
            {**EXPERTS, "num_experts": 16},
            {"norm_topk_prob": True},
            None,
            "sum to 1|norm_topk_prob",
        ),
        ("llama", {}, {}, cap_logits, "soft-cap the logits were capped at 30"),
    ],
)
def test_what_a_loader_misreads_is_named_and_leaves_nothing(tmp_path, family, fields, misread, alter, words):
    steps = Review(tmp_path, family, fields, misread, alter).steps()
    (cause,) = {f"{cause['id']} {cause['what']}" for step in steps for cause in step["causes"]}
    assert any(option in cause for option in words.split("|"))
    assert max(step["left"] for step in steps) < 1e-4 < max(step["error"] for step in steps)


def test_tensors_too_wrong_to_match_are_named_at_the_next_step(tmp_path, monkeypatch):
    llama, rotated = transformers.models.llama.modeling_llama, []
    rotate = llama.apply_rotary_pos_emb

    def scramble(port):
        port.model.rotary_emb.inv_freq[:4] = torch.tensor([0.3, 1.0, 0.05, 0.7])
        monkeypatch.setattr(
            llama, "apply_rotary_pos_emb", lambda *args: rotated.append(rotate(*args)) or rotated[-1]
        )

    review = Review(tmp_path, "llama", alter=scramble)
    monkeypatch.undo()
    tensorfile.save(review.path, {**review.trace, "q": rotated[0][0], "k": rotated[0][1]})
    first = next(step for step in review.steps() if step["left"] > 0.1)
    assert first["tensor"] == "model.layers.0.self_attn.o_proj"
    assert sorted(first["strays"]) == ["k", "q"]


def test_weights_that_went_through_half_precision_are_named(tmp_path):
    review = Review(
        tmp_path, "llama", alter=lambda port: [w.copy_(w.half()) for w in port.parameters()], shown=()
    )
    assert review.causes_of_output() == [("reduced-precision", "the weights were rounded to float16")]


def test_a_hybrid_has_layers():
    config = transformers.JambaConfig(**SIZES, attn_layer_period=2, attn_layer_offset=1)
    assert layers_of(transformers.JambaModel(config)) == ["layers.0", "layers.1"]


class Joined(nn.Module):
    def forward(self, x):
        whole = x.new_empty(len(x), 2 * x.shape[1])
        whole[:, : x.shape[1]].copy_(x.exp())
        whole[:, x.shape[1] :].copy_(x.sin())
        return whole.softmax(-1)


def test_what_is_written_through_a_view_is_computed_again():
    x, other = torch.randn(2, 3, 4)
    subject = Subject("Joined", lambda _: Joined(), Instance(Joined, torch.float32), Call(()))
    tape = subject.tape(Input("", named={"x": x}), torch.float32, is_whole=True)
    pins = {next(step for step in tape.steps if step.name == "exp"): [other]}
    again = replay.rounded(replay.segment(tape.steps[-1], pins), pins, "float32")[tape.steps[-1]][0]
    torch.testing.assert_close(again, torch.cat([other, x.sin()], 1).softmax(-1))


def test_a_token_that_stands_for_a_picture_is_never_sent_without_one():
    config = transformers.LlamaConfig(**SIZES, image_token_id=48)
    first = Instance(lambda: transformers.LlamaForCausalLM(config), torch.float32)
    inputs = models.Inputs(Subject("llama", lambda _: first.module, first, Call(())), {}, 0).usual()
    sent = {token for input in inputs for token in input.x.flatten().tolist()}
    assert {47, 48, 49} & sent == {47, 49}
