"""The demo's YAML file: the `cp_attention` block, the model and the training run."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from te_cp_attention.arguments import choose
from te_cp_attention.config import Config, ConfigError, load_config

RANK_AXES = ("tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size")


@dataclass(frozen=True)
class Recipe:
    attention: Config
    model: dict[str, Any]  # keyword arguments of Megatron's TransformerConfig
    steps: int = 16
    seq_length: int = 256
    micro_batch_size: int = 1
    microbatches: int = 4
    learning_rate: float = 1e-3
    packed: bool = False

    @property
    def cp_size(self) -> int:
        return self.model.get("context_parallel_size", 1)

    @property
    def layout(self) -> str:
        return self.attention.layout or "zigzag"

    @property
    def is_hybrid(self) -> bool:
        return self.model.get("experimental_attention_variant") == "gdn"

    @property
    def world_size(self) -> int:
        return math.prod(self.model.get(axis, 1) for axis in RANK_AXES)

    def stock(self) -> "Recipe":
        """The same model and data on one rank, with Megatron's attention and no recompute."""
        model = {
            key: value
            for key, value in self.model.items()
            if not any(word in key for word in ("parallel", "recompute", "cp_comm_type"))
        }
        if self.is_hybrid:  # These two choose Megatron's own recurrence and convolution, in torch.
            model |= {"gdn_kernel_backend": "torch", "deterministic_mode": True}
        return dataclasses.replace(self, attention=Config(enabled=False), model=model)


def read_recipe(path: Path) -> Recipe:
    attention = load_config(path)
    try:
        sections = yaml.safe_load(path.read_bytes())
        _check_names("section", sections, ("cp_attention", "model", "training"))
        model, training = (_section(sections, name) for name in ("model", "training"))
        model.pop("cp_attention", None)
        _check_types(model, dict.fromkeys(RANK_AXES, int))
        kinds = {field.name: field.type for field in dataclasses.fields(Recipe)[2:]}
        _check_names("training key", training, kinds)
        if isinstance(training.get("learning_rate"), str | int):  # PyYAML takes 1e-3 for text
            training["learning_rate"] = float(training["learning_rate"])
        _check_types(training, kinds)
        recipe = Recipe(attention, model, **training)
        _check_sizes(recipe)
    except (ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None
    return recipe


def _check_names(kind: str, names: Iterable[str], valid: Iterable[str]) -> None:
    for name in names:
        choose(kind, name, tuple(valid))


def _section(sections: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(sections.get(name), dict):
        raise ValueError(f"the demo needs a '{name}' section with keys, as in configs/gpt.yaml.")
    return sections[name]


def _check_types(section: dict[str, Any], kinds: dict[str, Any]) -> None:
    for key in section.keys() & kinds.keys():
        value, kind = section[key], kinds[key]
        if type(value) is not kind or (kind is not bool and value <= 0):
            wanted = "true or false" if kind is bool else f"a positive {kind.__name__}"
            raise ValueError(f"{key}={value!r} must be {wanted}.")


def _check_sizes(recipe: Recipe) -> None:
    if recipe.seq_length % (2 * recipe.cp_size):
        raise ValueError(
            f"seq_length={recipe.seq_length} must be a multiple of "
            f"2 * context_parallel_size = {2 * recipe.cp_size}."
        )
    if recipe.layout != "zigzag" and not recipe.packed:
        raise ValueError(f"the demo takes layout: {recipe.layout} only with packed: true.")
    has_tp = recipe.model.get("tensor_model_parallel_size", 1) > 1
    if recipe.is_hybrid and (recipe.cp_size == 1 or has_tp):
        raise ValueError(
            "the demo takes gated-delta layers only with context_parallel_size above 1, and "
            "without tensor parallelism."
        )
    if recipe.packed and recipe.micro_batch_size != 1:
        raise ValueError(f"micro_batch_size={recipe.micro_batch_size} must be 1 with packed text.")
