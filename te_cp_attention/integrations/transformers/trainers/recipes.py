"""Let a recipe of TRL hold the block. TRL hands each key that it does not know to its launcher."""

import pkgutil
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from ....adapters import trl
from ....config import Config, ConfigError, load_config
from ...errors import SwitchError
from ...imports import after_import


def take_block_from_recipes(settings: Config, undo: ExitStack) -> None:
    after_import(trl.module_of(trl.PARSER), partial(_patch_parser, settings, undo), undo)


def _patch_parser(settings: Config, undo: ExitStack) -> None:
    try:
        parser = pkgutil.resolve_name(trl.PARSER)
        plain = getattr(parser, trl.RECIPE_READER)
    except AttributeError:
        raise SwitchError(
            f"trl has moved {trl.PARSER}.{trl.RECIPE_READER}, which cp_attention relies on. "
            "Install TRL 1.20."
        ) from None

    @wraps(plain)
    def without_block(self: Any, /, cp_attention: Any = None, **recipe: Any) -> Any:
        if cp_attention is not None and load_config({"cp_attention": cp_attention}) != settings:
            raise ConfigError(
                f"TRL's recipe has cp_attention: {cp_attention}, but run was given {settings}. "
                "Give run that recipe as its --config, or remove the block from the recipe."
            )
        return plain(self, **recipe)

    setattr(parser, trl.RECIPE_READER, without_block)
    undo.callback(setattr, parser, trl.RECIPE_READER, plain)
