"""The `cp_attention` block of a YAML file or of a framework's config object."""

from te_cp_attention.config.document import ConfigError
from te_cp_attention.config.loading import ConfigSource, load_config
from te_cp_attention.config.settings import Config

__all__ = ["Config", "ConfigError", "ConfigSource", "load_config"]
