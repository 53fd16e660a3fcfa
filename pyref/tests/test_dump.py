"""dump.py as its users run it."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from pyref import dump
from pyref.record import folder

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

FEW = ("--case", "options-encoder-pre-dropout-*")


def run(out, *flags, **settings):
    if settings:
        given = out.with_name("given.json")
        given.write_text(json.dumps({"settings": settings}))
        flags = (*flags, "--given", given)
    return dump.main(["--out", str(out), *map(str, flags)])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def cases(folder):
    return {case["name"]: case for case in manifest(folder)["cases"]}


def test_the_seed_decides_every_byte(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert run(tmp_path / name, *FEW, "--seed", seed) == 0
    a, b, c = (contents(tmp_path / name) for name in "abc")
    assert a == b
    assert all(a[name] != c[name] for name in a)


def test_both_formats_hold_the_same_tensors(tmp_path):
    assert run(tmp_path, "--case", "storage") == 0
    for stem in ("weights", "storage"):
        pickled = torch.load(tmp_path / f"{stem}.pt", weights_only=True)
        torch.testing.assert_close(pickled, load_file(tmp_path / f"{stem}.safetensors"), rtol=0, atol=0)
    dtypes = {value.dtype for value in load_file(tmp_path / "weights.safetensors").values()}
    assert dtypes == {torch.float16, torch.bfloat16, torch.float64}
    assert all(manifest(tmp_path)["environment"][key] for key in ("torch", "blas", "cpu"))


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_foreign_folder_is_refused_and_left_alone(name, tmp_path, capsys):
    (tmp_path / name).write_text('{"files": {}}')
    assert run(tmp_path, *FEW) == 2
    assert "was not made by dump" in capsys.readouterr().err
    assert list(contents(tmp_path)) == [name]


def test_a_second_dump_replaces_only_its_own_files(tmp_path):
    out = tmp_path / "out"
    assert run(out, *FEW) == 0
    (out / "embed.go").write_text("mine")
    (tmp_path / "outside").write_text("mine")
    listed = manifest(out)
    listed["files"]["../outside"] = ""
    (out / "manifest.json").write_text(json.dumps(listed))

    assert run(out, "--case", "hard-encoder-pre-zero-input") == 0
    made = {"manifest.json", "hard.pt", "hard.safetensors", "weights.pt", "weights.safetensors"}
    assert set(contents(out)) == {"embed.go", *made}
    assert (tmp_path / "outside").exists()

    (out / "options.pt").write_text("mine")
    before = contents(out)
    assert run(out, *FEW) == 2
    assert contents(out) == before


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    assert run(tmp_path / "old", *FEW) == 0
    before = contents(tmp_path)

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(folder, "_checksum", full_disk)
    assert run(tmp_path / "old", *FEW, "--seed", 1) == 2
    assert run(tmp_path / "new", *FEW) == 2
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("source", ["--case", "--checkpoint"])
def test_a_full_disk_is_a_plain_error(source, tmp_path, capsys):
    resource = pytest.importorskip("resource")
    save_file(nn.TransformerEncoderLayer(16, 2, 32).state_dict(), tmp_path / "layer.safetensors")
    flags = FEW if source == "--case" else [source, tmp_path / "layer.safetensors"]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status = run(tmp_path / "out", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert capsys.readouterr().err.startswith("dump: error: ")
    assert not (tmp_path / "out").exists()


def test_cases_that_need_a_missing_package_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.models.llama.modeling_llama", None)
    assert run(tmp_path, "--case", "variants-encoder-r[em][sz]*") == 0
    assert "variants-encoder-rezero" in cases(tmp_path)
    skipped = {case["name"]: case["reason"] for case in manifest(tmp_path)["skipped"]}
    assert "needs the transformers package" in skipped["variants-encoder-rms"]


def test_a_pattern_that_matches_nothing_is_an_error(tmp_path):
    assert run(tmp_path / "out", "--case", "nothing") == 2
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_is_recorded_layer_by_layer(tmp_path):
    model = nn.Transformer(8, 2, 1, 2, 10, activation="gelu", norm_first=True, batch_first=True).eval()
    save_file(
        {**model.state_dict(prefix="model.core."), "model.head.weight": torch.ones(3, 8)}, tmp_path / "last"
    )
    out = tmp_path / "out"
    assert run(out, "--checkpoint", tmp_path / "last", nhead=2, activation="gelu", norm_first=True) == 0
    printed = " ".join(manifest(out)["notes"])
    assert "assumed: --set layer_norm_eps=1e-05" in printed
    assert "model.head.weight" in printed

    layers = [f"model-core-{path}" for path in ("encoder-layers-0", "decoder-layers-0", "decoder-layers-1")]
    assert list(cases(out)) == [*layers, "model-core", "model-core-padding"]
    assert not (out / "weights.pt").exists()
    whole, alone = load_file(out / "model.safetensors"), load_file(out / "layers.safetensors")
    inputs = {name: whole[f"model-core.inputs.{name}"] for name in ("src", "tgt", "tgt_mask")}
    assert torch.equal(model(**inputs), whole["model-core.float32.output"])
    torch.testing.assert_close(
        alone[f"{layers[2]}.float32.output"], whole["model-core.float32.decoder.layers.1"]
    )


def test_a_checkpoint_may_hold_bare_layers_and_lists(tmp_path):
    model = nn.ModuleDict(
        {
            "blocks": nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 3, bias=False) for _ in range(11)),
            "reader": nn.TransformerDecoderLayer(6, 2, 5).double(),
        }
    )
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    out = tmp_path / "out"
    assert run(out, "--checkpoint", tmp_path / "model.safetensors", nhead=2, seq=3) == 0
    found = cases(out)
    assert [found["blocks"]["config"][key] for key in ("num_layers", "bias", "final_norm")] == [
        11,
        False,
        False,
    ]
    assert found["reader"]["config"]["layer"] == "decoder"
    weights = load_file(out / "weights.safetensors")
    assert torch.equal(weights["blocks.layers.10.linear1.weight"], model["blocks"][10].linear1.weight)


@pytest.mark.parametrize(
    ("dropped", "settings", "message"),
    [
        ("self_attn.in_proj_weight", {}, "holds no torch.nn Transformer layer"),
        ("norm2.bias", {}, "norm2.bias"),
        ("", {"nhead": 3}, "not divisible by nhead 3"),
        ("", {"d_model": 16}, "the weights say 8"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_explained(dropped, settings, message, tmp_path, capsys):
    state = nn.TransformerEncoderLayer(8, 2, 10).state_dict()
    state.pop(dropped, None)
    save_file(state, tmp_path / "layer.safetensors")
    assert run(tmp_path / "out", "--checkpoint", tmp_path / "layer.safetensors", **settings) == 2
    assert message in capsys.readouterr().err
