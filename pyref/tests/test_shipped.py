from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pyref.against.cases.shipped import Filled
from pyref.base.errors import Refusal


def reference(build):
    """As much of a Subject as Filled uses."""
    module = build()
    return SimpleNamespace(
        name="Net",
        build=lambda _: build(),
        load=module.load_state_dict,
        run=lambda *_: module(torch.ones(1, 3)),
    )


def net():
    return nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2))


def test_a_class_that_draws_its_weights_takes_the_files_under_any_prefix():
    stored = {f"model.{name}": value for name, value in net().state_dict().items() if name != "1.bias"}
    filled = Filled(reference(net), stored, notes := [])
    filled.check(None)
    assert filled.weights["0.weight"].equal(stored["model.0.weight"])
    assert "the file's weights" in notes[0]

    del stored["model.0.bias"]
    with pytest.raises(Refusal, match=r"no tensor for 1 of the weights of Net, such as 0\.bias"):
        Filled(reference(net), stored, []).check(None)
    with pytest.raises(Refusal, match="draws weights at random"):
        Filled(reference(net), {}, [])


def test_a_class_that_loads_a_checkpoint_keeps_it():
    checkpoint = net().state_dict()

    def loaded():
        module = net()
        module.load_state_dict(checkpoint)
        return module

    filled = Filled(reference(loaded), net().state_dict(), notes := [])
    assert filled.weights["0.weight"].equal(checkpoint["0.weight"])
    assert not notes
