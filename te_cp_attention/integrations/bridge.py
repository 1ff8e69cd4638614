"""The `cp_attention` block in a Megatron-Bridge recipe, and Hydra overrides of it."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from te_cp_attention.config import Config, ConfigError, load_config
from te_cp_attention.config.document import read_text
from te_cp_attention.config.loading import find_config
from te_cp_attention.integrations.megatron import enable

Recipe = TypeVar("Recipe")

_OUR_OVERRIDE = re.compile(r"(?P<operator>\+{0,2}|~)(?:model\.)?(?P<rest>cp_attention([.=].*)?)")


def process_config_with_overrides(
    config: Recipe,
    config_filepath: str | os.PathLike[str] | None = None,
    cli_overrides: Sequence[str] | None = None,
) -> Recipe:
    """Bridge's function of this name, which also takes `cp_attention` and turns the switch on.

    Bridge skips a key that its configs do not declare, so the block is taken out of the file and
    of the overrides, and the rest goes to Bridge. The block must be in at least one of the two.
    """
    from megatron.bridge.training.utils import omegaconf_utils

    ours = [text for text in cli_overrides or () if _OUR_OVERRIDE.fullmatch(text)]
    theirs = [text for text in cli_overrides or () if text not in ours]
    for text in theirs:  # Bridge would only warn, and a misspelt `enabled=false` would stay on.
        name = re.split(r"[.=]", text.lstrip("+~").removeprefix("model."))[0]
        if get_close_matches(name, ["cp_attention"], cutoff=0.85):
            raise ConfigError(f"The override '{text}' names '{name}'. Did you mean 'cp_attention'?")
    settings = _settings(config_filepath, ours)
    with tempfile.TemporaryDirectory() as folder:
        rest = None if config_filepath is None else _without_block(config_filepath, Path(folder))
        config = omegaconf_utils.process_config_with_overrides(config, rest, theirs)
    enable(settings)
    return config


def _settings(path: str | os.PathLike[str] | None, overrides: list[str]) -> Config:
    from megatron.bridge.training.utils.omegaconf_utils import parse_hydra_overrides
    from omegaconf import OmegaConf

    if not overrides:
        if path is None:
            raise ConfigError(
                "No cp_attention block was given. Pass a config_filepath that has one, or an "
                "override such as model.cp_attention.enabled=true."
            )
        return load_config(path)
    in_file = (path is not None and find_config(path)) or Config()
    # `++` sets a key whether or not it exists, and leaves a misspelt one for load_config to name.
    forced = [
        ("~" if match["operator"] == "~" else "++") + match["rest"]
        for match in map(_OUR_OVERRIDE.fullmatch, overrides)
        if match
    ]
    document = OmegaConf.create({"cp_attention": dataclasses.asdict(in_file)})
    return load_config({"model": parse_hydra_overrides(document, forced)})


def _without_block(path: str | os.PathLike[str], folder: Path) -> str:
    from omegaconf import OmegaConf

    document: Any = OmegaConf.to_container(OmegaConf.create(read_text(Path(path)).lstrip("\ufeff")))
    for parent in (document, document.get("model")):
        if isinstance(parent, dict):
            parent.pop("cp_attention", None)
    OmegaConf.save(OmegaConf.create(document), folder / "recipe.yaml")
    return str(folder / "recipe.yaml")
