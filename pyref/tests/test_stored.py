import pytest
import torch
import torch.nn.functional as F

from pyref.against.cases import hub, stored
from pyref.against.cases.inputs import Input
from pyref.against.cases.stored import Stored
from pyref.against.cases.subject import Subject
from pyref.subject.calling import Call
from pyref.subject.instance import Instance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_stored_matrix_computes_what_a_widened_one_does(dtype):
    torch.manual_seed(0)
    matrix, bias = torch.randn(3000, 400).bfloat16(), torch.randn(3000, dtype=dtype)
    x, ids = torch.randn(2, 5, 400, dtype=dtype), torch.tensor([[0, 2999]])
    for use in (
        lambda w: F.linear(x, w, bias),
        lambda w: F.linear(x.transpose(0, 1), w),
        lambda w: torch.addmm(bias, x[0], w.T),
        lambda w: F.embedding(ids, w),
        lambda w: torch.stack([w, w])[1] + 1,
    ):
        torch.testing.assert_close(use(Stored(matrix, dtype)), use(matrix.to(dtype)))
    halved = stored.times(matrix.float(), 0.5).to(dtype)
    torch.testing.assert_close(F.linear(x, halved), F.linear(x, matrix.to(dtype) / 2))


def test_a_checkpoint_is_never_widened(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=300)).bfloat16()
    model.save_pretrained(tmp_path)
    reference, ids = hub.load(str(tmp_path), {}, True, hub.Remarks()), torch.arange(7)[None]
    for dtype in (torch.float32, torch.float64):
        matrices = [p for p in reference.instance(dtype).module.parameters() if p.dim() > 1]
        assert {stored.as_stored(matrix).dtype for matrix in matrices} == {torch.bfloat16}
    plain = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    got = reference.run(Input("", named={"input_ids": ids}), torch.float32)
    torch.testing.assert_close(got, plain(ids).logits)


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(1024, 5120), torch.nn.Linear(5120, 1024, bias=False)
        self.turned = self.down.weight.detach().T

    def forward(self, x):
        return self.up(x) @ self.turned


def test_a_large_weight_is_held_once_unless_its_module_keeps_a_view_of_it():
    subject = Subject("Wide", lambda _: Wide(), Instance(Wide, torch.float32), Call(()))
    weights, x = {name: w.detach() for name, w in Wide().named_parameters()}, torch.randn(2, 1024)
    subject.load(weights)
    want = F.linear(F.linear(x, weights["up.weight"], weights["up.bias"]), weights["down.weight"])
    torch.testing.assert_close(subject.run(Input("", named={"x": x}), torch.float32), want)
    for dtype in (torch.float32, torch.float64):
        held = stored.as_stored(subject.instance(dtype).module.up.weight)
        assert held.data_ptr() == weights["up.weight"].data_ptr()
