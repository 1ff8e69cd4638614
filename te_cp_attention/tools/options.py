"""The options that describe an attention call, which `check` and `plan` share."""

import argparse
import math
import re

import torch

from ..choices import CP_COMM_TYPES
from ..config import Config, ConfigError, load_config
from ..layout import NAMES, ZIGZAG
from ..offsets import MOST_DOCUMENTS, MOST_RANKS, MOST_TOKENS, MOST_TOKENS_PER_RANK
from .workload import Workload

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
A2A_SIZE = 2


class UsageError(ConfigError):
    """Bad options. The command line prints it without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number above 0")
    return int(text)


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0")
    return number


def _documents(text: str) -> tuple[int, ...]:
    lengths: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?:([1-9]\d{0,9})x)?([1-9]\d{0,9})\s*", part)
        if match is None:
            raise argparse.ArgumentTypeError(f"{part!r} is no length. Write, say, 9000,16x500")
        if len(lengths) + (count := int(match[1] or 1)) > MOST_DOCUMENTS:
            raise argparse.ArgumentTypeError(f"a pack holds at most {MOST_DOCUMENTS} documents")
        lengths += [int(match[2])] * count
    return tuple(lengths)


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a YAML file with a cp_attention block")
    add("--cp-size", type=positive, metavar="N", help="ranks that share a sequence")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--tokens", type=positive, metavar="N", help="of the whole sequence, over all ranks")
    length("--documents", type=_documents, metavar="LIST", help="a pack, such as 9000,16x500")
    add("--batch", type=positive, default=1, metavar="N", help="dense sequences (default 1)")
    add("--heads", type=positive, metavar="N", help="query heads on one tensor-parallel rank")
    add("--kv-heads", type=positive, metavar="N", help="K/V heads (default: a quarter, if whole)")
    add("--head-size", type=positive, default=128, metavar="N", help="of Q and K (default 128)")
    add("--v-head-size", type=positive, metavar="N", help="of V, where it differs")
    add("--mask", choices=("causal", "no_mask"), default="causal", help="default: causal")
    add("--window", type=positive, metavar="N", help="keys seen before a query; no_mask: and after")
    add("--layout", choices=NAMES, help="how tokens are dealt to the ranks")
    add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")
    add("--cp-comm-type", choices=CP_COMM_TYPES, help="wins over the config's")
    add("--a2a-size", type=positive, metavar="N", help="ranks in a2a+p2p's inner group (default 2)")


def most_tokens(cp_size: int) -> int:
    return min(MOST_TOKENS, MOST_TOKENS_PER_RANK * cp_size)


def workload_of(
    options: argparse.Namespace, layout: str | None, cp_size: int, tokens: int, heads: int
) -> Workload:
    """`tokens` and `heads` are the command's defaults."""
    heads, tokens = options.heads or heads, options.tokens or tokens
    kv_heads = options.kv_heads or (heads if heads % 4 else heads // 4)
    if heads % kv_heads:
        raise UsageError(f"--kv-heads {kv_heads} must divide --heads {heads}.")
    if options.documents and options.batch > 1:
        raise UsageError(
            f"--batch {options.batch} is for --tokens. List all of --documents instead."
        )
    if cp_size > MOST_RANKS:
        raise UsageError(f"--cp-size {cp_size} is too large. The limit is {MOST_RANKS:,}.")
    total = sum(options.documents or [tokens]) * options.batch
    if total > most_tokens(cp_size):
        raise UsageError(
            f"{total:,} tokens are too many for --cp-size {cp_size}. The limits are "
            f"{MOST_TOKENS_PER_RANK:,} per rank and {MOST_TOKENS:,} in all."
        )
    workload = Workload(
        "",
        tokens,
        (heads, kv_heads),
        window=options.window and options.window + 1,
        cp_size=cp_size,
        batch=options.batch,
        dims=(options.head_size, options.v_head_size or options.head_size),
        causal=options.mask == "causal",
        layout=layout or ZIGZAG,
        dtype=DTYPES[options.dtype],
    )
    if options.documents:
        return workload.with_documents(options.documents)
    if tokens % workload.multiple:
        raise UsageError(
            f"--tokens {tokens} must be a multiple of {workload.multiple} for the "
            f"{workload.layout} layout over {cp_size} ranks. Try {workload.offsets()[-1]}."
        )
    return workload


def config_of(options: argparse.Namespace) -> Config:
    config = Config() if options.config is None else load_config(options.config)
    if not config.enabled:
        raise UsageError(
            f"{options.config} has cp_attention.enabled=false, so training would not use this "
            "attention. Set it to true, or leave --config out."
        )
    return config


def comm_types_of(
    options: argparse.Namespace, config: Config, cp_size: int, default: tuple[str, ...]
) -> tuple[str, ...]:
    named = options.cp_comm_type or config.cp_comm_type or default
    types = (named,) if isinstance(named, str) else tuple(dict.fromkeys(named))
    if options.a2a_size is not None and "a2a+p2p" not in types:
        raise UsageError(f"--a2a-size {options.a2a_size} needs --cp-comm-type a2a+p2p.")
    if "a2a+p2p" in types and cp_size % (inner := options.a2a_size or A2A_SIZE):
        raise UsageError(f"--a2a-size {inner} must divide --cp-size {cp_size}.")
    return types
