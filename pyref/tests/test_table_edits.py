import pytest
import torch

from pyref.against.cases.inputs import Input
from pyref.against.cases.subject import Subject
from pyref.against.edits import edits
from pyref.subject.calling import Call
from pyref.subject.instance import Instance

transformers = pytest.importorskip("transformers")
PLAIN, SCALED = {"rope_type": "default"}, {"rope_type": "linear", "factor": 8.0}
INPUT = Input("", named={"input_ids": torch.arange(12)[None]})


def gemma(local=PLAIN, local_base=1e4, whole=SCALED):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 20}
    config = transformers.Gemma3TextConfig(
        **sizes,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        initializer_range=0.3,
        rope_parameters={
            "sliding_attention": {**local, "rope_theta": local_base},
            "full_attention": {**whole, "rope_theta": 1e6},
        },
    )

    def build(_=None):
        torch.manual_seed(0)
        return transformers.Gemma3TextModel._from_config(config, attn_implementation="eager")

    return Subject("gemma", build, Instance(build, torch.float32), Call(()))


def rounded():
    port = gemma()
    table = port.module.rotary_emb.sliding_attention_inv_freq
    table.data = table.bfloat16().float()
    return port


@pytest.mark.parametrize(
    ("words", "port"),
    [
        ("`sliding_attention_inv_freq` were scaled as `full_attention_inv_freq` is", lambda: gemma(SCALED)),
        (
            "`full_attention_inv_freq` were scaled as `sliding_attention_inv_freq` is",
            lambda: gemma(whole=PLAIN),
        ),
        ("`sliding_attention_inv_freq` were `full_attention_inv_freq`", lambda: gemma(SCALED, 1e6)),
        ("`sliding_attention_inv_freq` were rounded to bfloat16", rounded),
    ],
)
def test_an_edit_changes_one_of_two_tables(words, port):
    reference, wrong = gemma(), port().run(INPUT, torch.float32).detach()
    edit = next(edit for edit in edits.of(reference.tape(INPUT, torch.float32), 0) if edit.words() == words)
    assert not torch.allclose(reference.run(INPUT, torch.float32), wrong, atol=1e-4)
    torch.testing.assert_close(reference.altered(INPUT, torch.float32, edits.alterations([edit])), wrong)
