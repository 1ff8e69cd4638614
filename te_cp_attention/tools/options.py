"""The options that describe an attention call, which `check` and `plan` share."""

import argparse
import math
import re
from dataclasses import dataclass

import numpy as np
import torch

from ..choices import CP_COMM_TYPES
from ..config import Config, ConfigError, load_config
from ..frontend.boundaries import MOST_DOCUMENTS
from ..frontend.checks import MOST_TOKENS, MOST_TOKENS_PER_RANK
from ..indexing import Ints, exclusive_sum
from ..sharding import CONTIGUOUS, ZIGZAG

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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
    add("--layout", choices=(ZIGZAG, CONTIGUOUS), default=ZIGZAG, help="default: zigzag")
    add("--dtype", choices=DTYPES, default="bf16", help="default: bf16")
    add("--cp-comm-type", choices=CP_COMM_TYPES, help="wins over the config's")
    add("--a2a-size", type=positive, metavar="N", help="ranks in a2a+p2p's inner group (default 2)")


@dataclass(frozen=True)
class Shapes:
    cp_size: int
    lengths: tuple[int, ...]
    packed: bool
    batch: int
    heads: int
    kv_heads: int
    head_sizes: tuple[int, int]
    causal: bool
    window: tuple[int, int]  # as TransformerEngine writes it
    layout: str
    dtype: torch.dtype
    a2a_size: int

    @property
    def multiple(self) -> int:
        """Of the lengths that the layout can cut."""
        return self.cp_size * (2 if self.layout == ZIGZAG and self.cp_size > 1 else 1)

    @property
    def offsets(self) -> Ints:
        """`cu_seqlens_padded`, with the least padding that the layout needs."""
        lengths = np.array(self.lengths)
        offsets = exclusive_sum(lengths + -lengths % self.multiple * (self.layout == ZIGZAG))
        offsets[-1] += -offsets[-1] % self.multiple
        return offsets

    @property
    def tokens(self) -> int:
        return int(self.offsets[-1])

    def __str__(self) -> str:
        length = f"{self.batch} x {self.tokens:,} tokens"
        if self.packed:
            padding = self.tokens - sum(self.lengths)
            length = f"{len(self.lengths):,} documents in {self.tokens:,} tokens"
            length += f" ({padding:,} of them padding)" if padding else ""
        mask = "causal" if self.causal else "no mask"
        mask += f", window {self.window}" if self.window[0] >= 0 else ""
        heads = "{}/{} heads of {}/{}".format(self.heads, self.kv_heads, *self.head_sizes)
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{length}, {mask}, {heads}, {dtype}, CP={self.cp_size}, {self.layout}"


def shapes_of(options: argparse.Namespace, cp_size: int, tokens: int, heads: int) -> Shapes:
    """`tokens` and `heads` are the command's defaults."""
    heads, causal, left = options.heads or heads, options.mask == "causal", options.window or -1
    shapes = Shapes(
        cp_size,
        lengths=options.documents or (options.tokens or tokens,),
        packed=options.documents is not None,
        batch=options.batch,
        heads=heads,
        kv_heads=options.kv_heads or (heads if heads % 4 else heads // 4),
        head_sizes=(options.head_size, options.v_head_size or options.head_size),
        causal=causal,
        window=(left, 0 if causal else left),
        layout=options.layout,
        dtype=DTYPES[options.dtype],
        a2a_size=options.a2a_size or 2,
    )
    if heads % shapes.kv_heads:
        raise UsageError(f"--kv-heads {shapes.kv_heads} must divide --heads {heads}.")
    if shapes.packed and shapes.batch > 1:
        raise UsageError(
            f"--batch {shapes.batch} is for --tokens. List all of --documents instead."
        )
    total = sum(shapes.lengths) * shapes.batch
    if total > min(MOST_TOKENS, MOST_TOKENS_PER_RANK * cp_size):
        raise UsageError(
            f"{total:,} tokens are too many for --cp-size {cp_size}. The limits are "
            f"{MOST_TOKENS_PER_RANK:,} per rank and {MOST_TOKENS:,} in all."
        )
    if not shapes.packed and shapes.tokens != shapes.lengths[0]:
        raise UsageError(
            f"--tokens {shapes.lengths[0]} must be a multiple of {shapes.multiple} for the "
            f"{shapes.layout} layout over {cp_size} ranks. Try {shapes.tokens}."
        )
    return shapes


def config_of(options: argparse.Namespace) -> Config:
    config = Config() if options.config is None else load_config(options.config)
    if not config.enabled:
        raise UsageError(
            f"{options.config} has cp_attention.enabled=false, so training would not use this "
            "attention. Set it to true, or leave --config out."
        )
    return config


def comm_types_of(
    options: argparse.Namespace, config: Config, shapes: Shapes, default: tuple[str, ...]
) -> tuple[str, ...]:
    named = options.cp_comm_type or config.cp_comm_type or default
    types = (named,) if isinstance(named, str) else tuple(dict.fromkeys(named))
    if options.a2a_size is not None and "a2a+p2p" not in types:
        raise UsageError(f"--a2a-size {options.a2a_size} needs --cp-comm-type a2a+p2p.")
    if "a2a+p2p" in types and shapes.cp_size % shapes.a2a_size:
        raise UsageError(f"--a2a-size {shapes.a2a_size} must divide --cp-size {shapes.cp_size}.")
    return types
