"""A mixture is taped a second time with the port's values in place, which must lose none of its steps."""

import torch
import transformers

from pyref.against.comparison import Comparison
from pyref.base import tensorfile

MARGINS = {"float32": 32, "float16": 4, "bfloat16": 4, "8 bits": 2.5, "4 bits": 2.5}


def test_a_fault_in_the_experts_shows_there_and_nowhere_else(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, **sizes)
    port = transformers.MixtralForCausalLM(config).eval()
    port.save_pretrained(tmp_path / "model")
    weight = port.model.layers[1].mlp.experts.down_proj
    weight.data += 0.03 * torch.randn_like(weight)
    trace = {"input_ids": torch.randint(50, (1, 20))}
    for name, module in port.named_modules():
        if name.endswith(("norm", "_proj", "mlp", ".0", ".1")):
            module.register_forward_hook(lambda _, __, result, name=name: trace.update({name: result}))
    trace["output"] = port(trace["input_ids"]).logits
    path, model = tmp_path / "trace.safetensors", str(tmp_path / "model")
    tensorfile.save(path, trace)

    asked = {
        "candidate": None,
        "settings": {},
        "own_weights": True,
        "weights": "",
        "seed": 0,
        "is_trace": True,
    }
    comparison = Comparison(
        {**asked, "against": {"hub": model, "name": model, "class": None}, "inputs": str(path)}
    )
    comparison.record(
        {
            "sizes": None,
            "loaded": "",
            "has_steps": False,
            "has_weights": False,
            "out": str(tmp_path / "cases"),
        }
    )
    steps = comparison.follow({"shown": [("own-inputs", path)], "margins": MARGINS})["followed"]["own-inputs"]

    assert {step["tensor"] for step in steps} == trace.keys() - {"input_ids"}
    assert [step["tensor"] for step in steps if step["error"] > 1e-4] == ["model.layers.1.mlp"]
