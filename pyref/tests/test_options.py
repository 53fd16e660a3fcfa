import functools

import pytest
import torch.nn.functional as F
from torch import nn

from pyref.subject import options


@pytest.mark.parametrize(
    ("meaning", "value", "like", "written"),
    [
        ("activation", "relu", "gelu_new", "relu"),
        ("activation", "relu", "GELU", "ReLU"),
        ("activation", "gelu", F.relu, F.gelu),
        ("activation", "relu", functools.partial(nn.GELU, "tanh"), nn.ReLU),
        ("norm_last", True, True, False),
        ("norm_order", False, "Pre-LN", "Post-LN"),
        ("layer_norm_eps", 0.25, 1e-5, 0.25),
    ],
)
def test_a_setting_is_written_like_the_default_and_read_back(meaning, value, like, written):
    assert options.write(meaning, value, like) == written
    assert options.read(meaning, written) == value


@pytest.mark.parametrize(("meaning", "like"), [("norm_order", "rmsnorm"), ("causal", "auto")])
def test_an_argument_of_another_kind_claims_nothing(meaning, like):
    assert options.write(meaning, True, like) is options.EMPTY
    assert options.read(meaning, like) is None
