"""What is recorded is what unmodified PyTorch computes."""

import copy
import dataclasses
import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pyref.record import cast, execute, layer_cases, model_cases, under, variants
from pyref.record.measure import measure
from pyref.record.modules import build
from pyref.record.plan import CLEARANCE, Planner, lead

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

PLANS = {plan.name: plan for plan in (*layer_cases.plans(), *model_cases.plans())}
FIXTURES = Path(__file__).parents[2] / "fixtures"
TINY = [
    c for c in json.loads((FIXTURES / "manifest.json").read_text())["cases"] if c["group"] == "transformers"
]


@functools.cache
def stored_file(stem):
    return load_file(FIXTURES / f"{stem}.safetensors")


def record(name, seed=0, **changes):
    planner = Planner(seed)
    recorded = planner.record(dataclasses.replace(PLANS[name], **changes))
    return recorded, under(planner.weights, recorded.weights)


def test_names_are_unique():
    assert len(PLANS) == len([*layer_cases.plans(), *model_cases.plans()])


def test_recording_stages_leaves_the_output_bits_alone():
    recorded, weights = record("decoder-post-relu-allmasks-eval", stages=True)
    layer = nn.TransformerDecoderLayer(12, 3, 20, batch_first=True).eval()
    layer.load_state_dict(weights)
    assert torch.equal(layer(**recorded.inputs), recorded.measurement.float32["output"])


@pytest.mark.parametrize("name", ["decoder-pre-gelu-allmasks-eval", "decoder-post-relu-memory-float-eval"])
def test_stages_chain_into_each_other(name):
    recorded, weights = record(name, stages=True)
    stage, weights = recorded.measurement.float64, cast(weights, torch.float64)

    def close(a, b):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-13)

    for attention in ("self_attn", "multihead_attn"):
        close(stage[f"{attention}.weights"] @ stage[f"{attention}.v"], stage[f"{attention}.context"])
        merged = stage[f"{attention}.context"].transpose(1, 2).flatten(2)
        out_proj = under(weights, f"{attention}.out_proj")
        close(merged @ out_proj["weight"].T + out_proj["bias"], stage[attention])
    close(recorded.inputs["tgt"] + stage["self_attn"], stage["residual1"])
    skip = stage["residual2" if recorded.config["norm_first"] else "norm2"]
    close(skip + stage["linear2"], stage["residual3"])
    assert list(stage)[-2:] == ["residual3" if recorded.config["norm_first"] else "norm3", "output"]


@pytest.mark.parametrize("name", ["decoder-pre-gelu-nomask-train", "options-decoder-post-seq-first-train"])
def test_keep_masks_are_those_that_the_unmodified_layer_draws(name):
    recorded, weights = record(name)
    layer = build(recorded.config, weights)
    inputs = {key: value for key, value in recorded.inputs.items() if not key.startswith("keep.")}
    torch.manual_seed(5)
    unwatched = layer(**inputs)
    torch.manual_seed(5)
    masks = execute.draw_keep_masks(layer, recorded.config, inputs)
    sites = ["self_attn", "dropout1", "multihead_attn", "dropout2", "dropout", "dropout3"]
    assert list(masks) == [f"keep.{site}" for site in sites]
    assert masks["keep.multihead_attn"].shape == (2, 3, 5, 7)
    assert torch.equal(execute.forward(layer, recorded.config, {**inputs, **masks}), unwatched)


@pytest.mark.parametrize(
    "name",
    [
        "decoder-pre-gelu-memory-float-eval",
        "options-decoder-post-seq-first-train",
        "masked-rows-decoder-pre-empty-row",
        "gradients-transformer-masks",
    ],
)
def test_the_variant_wiring_with_no_variant_is_torch_nn(name, monkeypatch):
    recorded, weights = record(name, stages=True)
    monkeypatch.setattr(variants, "needed", lambda _: True)
    module = build({**recorded.config, "dtype": "float64"}, weights)
    assert any(isinstance(part, variants.Layer) for part in module.modules())
    ours = execute.answer(module, recorded.config, cast(recorded.inputs, torch.float64), with_stages=True)
    assert list(ours) == list(recorded.measurement.float64)
    torch.testing.assert_close(ours, recorded.measurement.float64, rtol=0, atol=1e-12)


@pytest.mark.parametrize("case", TINY, ids=lambda case: case["name"])
def test_our_models_are_the_transformers_library_s(case):
    stored = under(stored_file("transformers"), case["name"])
    every = stored_file("weights")
    weights = under(every, case["weights"]) | {name: every[at] for name, at in case.get("shared", {}).items()}
    model = build({**case["config"], "dtype": "float64"}, weights)
    ours = execute.answer(model, case["config"], cast(under(stored, "inputs"), torch.float64))
    torch.testing.assert_close(ours, {name: stored[f"float64.{name}"] for name in ours}, rtol=0, atol=1e-12)


def test_float64_is_not_lowered_to_float32_inside_borrowed_parts():
    recorded, weights = record("variants-encoder-everything")
    layer = build({**recorded.config, "dtype": "float64"}, weights)
    inputs = cast(recorded.inputs, torch.float64)
    # Finite differences at a step of 1e-6 would drown in any float32 rounding.
    assert torch.autograd.gradcheck(
        lambda src: execute.forward(layer, recorded.config, {**inputs, "src": src}),
        inputs["src"].requires_grad_(),
        fast_mode=True,
        atol=1e-8,
        rtol=1e-7,
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_case_sits_on_a_kink_or_a_tie(seed):
    relu, _ = record("gradients-decoder-stack-post", seed, stages=True)
    assert relu.measurement.float32["layers.1.linear1"].abs().min() >= CLEARANCE
    experts, _ = record("variants-encoder-moe", seed)
    assert lead(experts.measurement.float32["router"], 2).min() >= CLEARANCE


def test_gradients_run_from_the_output_back():
    recorded, _ = record("gradients-encoder-pre-nomask")
    owners = dict.fromkeys(name.split(".")[1] for name in recorded.measurement.float32 if name != "output")
    assert list(owners) == ["linear2", "linear1", "norm2", "self_attn", "norm1", "src"]


def test_hard_cases_overflow_a_naive_softmax():
    for name, limit in (("hard-encoder-pre-large-scores", 89), ("hard-encoder-post-huge-scores", 710)):
        stage = record(name, stages=True)[0].measurement.float64
        assert (stage["self_attn.q"] @ stage["self_attn.k"].mT / 2).max() > limit


def test_only_tagged_cases_have_fully_masked_rows():
    for name, plan in PLANS.items():
        if plan.masks and (plan.group in ("masked-rows", "shapes") or name.endswith("eval")):
            recorded, _ = record(name, seed=3, stages=True)
            rows = [w.sum(-1) for key, w in recorded.measurement.float32.items() if key.endswith(".weights")]
            assert any((total == 0).any() for total in rows) == bool(recorded.tags), name


def test_a_long_sum_s_gap_allows_for_a_plain_loop():
    narrow = nn.Linear(4096, 1, bias=False)
    narrow.weight.data.fill_(1e-4)[0, 0] = 4000  # in order, every later term is rounded away
    wide = copy.deepcopy(narrow).double()
    found = measure(narrow, wide, lambda m, x: {"output": m(x["src"]).detach()}, {"src": torch.ones(2, 4096)})
    assert found.gaps[0, 1] == pytest.approx(0.4095, abs=1e-3)
    assert found.gaps[0, 0] < 0.2
