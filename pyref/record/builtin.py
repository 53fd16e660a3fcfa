"""Records the built-in suite: the planned cases, and a tiny random model of each family."""

import contextlib
import fnmatch
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save

from pyref.base.errors import Refusal

from . import Recipe, borrowed, hub, layer_cases, model_cases
from .measure import Random
from .plan import MAX_DRAWS, Planner, random_parameter
from .store import Dump

_TINY = "transformers"  # the group of the tiny models
_GREEDY_TOKENS = 8


def record(seed: int, pattern: str, recipes: list[Recipe]) -> Dump:
    """Records the cases whose name or group matches. One that cannot run here is listed as skipped."""

    def chosen(*names: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name in names)

    torch.set_num_threads(1)  # faster at these sizes, and the same sums on any number of cores
    planner = Planner(seed)
    pickled = {"weights", "stacks", *(plan.group for plan in layer_cases.plans())}
    dump = Dump("the built-in cases", planner.weights, pickled=pickled)
    for plan in (*layer_cases.plans(), *model_cases.plans()):
        if chosen(plan.name, plan.group):
            with _skipping(dump, plan.name):
                dump.records.append(planner.record(plan))
    for recipe in recipes:
        name = f"{_TINY}-{recipe['name']}"
        if chosen(name, _TINY):
            with _skipping(dump, name):
                _record_tiny(dump, recipe, seed)
    return dump


@contextlib.contextmanager
def _skipping(dump: Dump, name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        dump.skipped[name] = str(error)
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:  # how an old release declines
        dump.skipped[name] = f"{type(error).__name__}: {error}"


def _save_random(recipe: Recipe, seed: int, folder: Path) -> None:
    """Writes a model with every parameter random, as save_pretrained does."""
    transformers = borrowed.library()
    transformers.logging.disable_progress_bar()
    family = recipe["name"]
    model = hub.auto_class(recipe).from_config(transformers.AutoConfig.for_model(**recipe["settings"]))
    # Some classes tie until they have loaded a head.
    if recipe["settings"].get("tie_word_embeddings") is False:
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone())
    for name, parameter in model.named_parameters():
        parameter.data.copy_(random_parameter(Random(seed, family + name), name, tuple(parameter.shape)))
    model.save_pretrained(folder)


def _record_tiny(dump: Dump, recipe: Recipe, seed: int) -> None:
    """Adds the model's cases and its checkpoint folder, which tests a direct loader, to dump."""
    family = recipe["name"]
    with tempfile.TemporaryDirectory() as folder:
        _save_random(recipe, seed, Path(folder))
        files = {name: (Path(folder) / name).read_bytes() for name in ("config.json", "model.safetensors")}
        model = hub.Model(folder, recipe, family, _TINY, _TINY)

    random = Random(seed, family)
    for _ in range(MAX_DRAWS):
        inputs = model.draw_inputs(random, batch=2, length=5, padded=False)
        greedy = model.decode_clearly(inputs["input_ids"], _GREEDY_TOKENS) if model.decodes else None
        if not model.decodes or greedy is not None:
            break
    else:
        raise Refusal("every prompt drawn leads to a tie between two tokens")

    name = f"{_TINY}-{family}"
    whole = model.record_whole(name, inputs)
    layers = model.record_layers(f"{name}-layer", inputs)
    # One layer stands for all of its kind. The whole model has each one's output.
    dump.records += [*{repr(layer.config): layer for layer in reversed([*layers])}.values()][::-1]
    dump.records.append(whole)
    recorded = {**inputs, "output.float32": whole.measurement.float32["output"]}
    recorded["output.float64"] = whole.measurement.float64["output"]
    if greedy is not None:
        recorded["greedy"] = greedy
    if model.config["layer"] == "gpt":
        dump.records.append(model.record_greedy(f"{name}-greedy", random))
    if model.decodes:
        dump.records.append(model.record_cached(f"{name}-cached", model.draw_inputs(random, 2, 9)))
    inputs = model.draw_inputs(random, 2, 5)
    dump.records.append(model.record_gradients(f"{name}-gradients", inputs, random))
    files["recorded.safetensors"] = save(recorded)
    dump.weights.update((f"{family}.{key}", value) for key, value in model.weights.items())
    dump.extra_files.update((f"checkpoints/{family}/{file}", content) for file, content in files.items())
