"""The `verl.plugins` entry point. Importing it hooks verl, which changes no job without a block."""

from te_cp_attention.integrations.verl.hooks import install

install()
