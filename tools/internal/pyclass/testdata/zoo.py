"""Lists the models of transformers for zoo_test.go, and makes the ports that misread a field of one."""

import copy
import functools
import inspect
import json
import random
import re
import sys

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

OTHERS = [
    "BertModel",
    "RobertaModel",
    "DistilBertModel",
    "AlbertModel",
    "ElectraModel",
    "DebertaV2Model",
    "ModernBertModel",
    "MPNetModel",
    "T5ForConditionalGeneration",
    "BartForConditionalGeneration",
    "PegasusForConditionalGeneration",
    "MT5EncoderModel",
    "ViTModel",
    "Dinov2Model",
    "CLIPVisionModel",
    "SiglipVisionModel",
    "SwinModel",
    "WhisperForConditionalGeneration",
    "Wav2Vec2Model",
    "HubertModel",
]
# The fields that change what a model computes, and not the shapes of its weights.
MATTERS = re.compile(
    r"(norm_|^)eps(ilon)?$|rope_theta|_act(ivation)?$|^activation(_function)?$|multiplier$|softcapping$|logit_scale"
    r"|logits_scaling|routed_scaling_factor|pre_attn_scalar|^sliding_window$|norm_topk_prob|parallel_residual"
    r"|scale_embedding|norm_before$|attention_chunk_size|max_distance$"
)


def leaves(fields, path=()):
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, str(name)))
        elif MATTERS.search(str(name)) and (value or value is False):
            yield (*path, name)


def misread(config, field):
    """A copy of a config with another value in one field."""
    config = copy.deepcopy(config)
    *outer, name = field.split(".")
    record = vars(config)
    for step in outer:
        record = record[step]
    value = record[name]
    if isinstance(value, str):
        record[name] = "gelu" if "gelu" not in value else "silu"
    elif isinstance(value, bool):
        record[name] = not value
    else:
        record[name] = (
            value * 10 if value < 1e-2 else value + 1 if "window" in name or "chunk" in name else value * 2
        )
    return config


def is_read(path, source):
    """Only a field of an inner record is read by its key."""
    before = r'(config\.|\[")' if len(path) > 1 else r"config\."
    return re.search(rf"{before}{path[-1]}\b", source)


@functools.cache
def source_of_parts(cls):
    """Less the file's other classes, such as a head that this one lacks. None if it cannot be built."""
    try:
        with torch.device("meta"):
            kinds = {base for part in cls(cls.config_class()).modules() for base in type(part).__mro__}
    except Exception:
        return None
    module = sys.modules[cls.__module__]
    own = [value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__]
    used = [v for v in own if inspect.isfunction(v) or v in kinds or not issubclass(v, torch.nn.Module)]
    return "".join(map(inspect.getsource, used))


def listed():
    for name in [*dict.fromkeys(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()), *OTHERS]:
        cls = getattr(transformers, name)
        if name in OTHERS or not any(
            "vision" in key or "audio" in key for key in cls.config_class.sub_configs
        ):
            config, source = cls.config_class(), inspect.getsource(sys.modules[cls.__module__])
            read = [path for path in leaves(config.to_dict()) if is_read(path, source)]
            fields = random.Random(name).sample(sorted(map(".".join, read)), min(2, len(read)))
            fields = [field for field in fields if is_read(field.split("."), source_of_parts(cls) or source)]
            yield {"module": cls.__module__, "class": name, "fields": fields}


if __name__ == "__main__":
    print(json.dumps(list(listed())))
