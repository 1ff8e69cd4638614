"""Time a Megatron GPT's forward and backward on one replayed rank. This imports Megatron."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig

from ....integrations.megatron import disable, enable, shard_packed_batch
from ....layout import BALANCED, ZIGZAG
from ....plan.runs import Ints
from ..link import replayed_rank
from ..steps import forget_packs
from ..timing import peak_mib
from .contenders import Line
from .packs import CP_SIZE, ROWS, across_the_range

OURS = BALANCED, ZIGZAG  # Any other mode is a cp_comm_type of TransformerEngine.
LAYERS, PACKS = 4, 6  # that are timed
GB_PER_S = 350.0


@dataclass(frozen=True)
class Model:
    fields: dict[str, Any]  # of its TransformerConfig
    spec: Callable[[TransformerConfig], Any]
    layers: int
    vocabulary: int
    rotary_percent: float = 1.0


LLAMA = Model(
    {
        "hidden_size": 4096,
        "ffn_hidden_size": 14336,
        "num_attention_heads": 32,
        "num_query_groups": 8,
    },
    lambda _: get_gpt_layer_with_transformer_engine_spec(),
    layers=32,
    vocabulary=128_256,
)


class Result(NamedTuple):
    ms: np.ndarray  # for each pack
    mib: float  # beyond the weights


@contextmanager
def megatron_rank(size: int, rank: int, gb_per_s: float) -> Iterator[None]:
    with replayed_rank(size, rank, gb_per_s):
        parallel_state.initialize_model_parallel(
            context_parallel_size=size, create_gloo_process_groups=False
        )
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        yield
        parallel_state.destroy_model_parallel()


@contextmanager
def switch_for(mode: str, gb_per_s: float) -> Iterator[None]:
    if mode in OURS:
        enable({"layout": mode, "cp_comm_type": "auto", "link_gb_per_s": gb_per_s})
    try:
        yield
    finally:
        disable()


def built(model: Model, mode: str, layers: int) -> GPTModel:
    """The vocabulary shrinks with the layers, so that the output layer keeps its share."""
    size = parallel_state.get_context_parallel_world_size()
    config = TransformerConfig(
        num_layers=layers,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        normalization="RMSNorm",
        add_bias_linear=False,
        apply_rope_fusion=True,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        calculate_per_token_loss=True,
        context_parallel_size=size,
        cp_comm_type="p2p" if mode in OURS else mode,
        **model.fields,
    )
    rope = {"position_embedding_type": "rope", "rotary_percent": model.rotary_percent}
    vocabulary = model.vocabulary * layers // model.layers
    return GPTModel(config, model.spec(config), vocabulary, ROWS * size, **rope).cuda()


def timed(gpt: GPTModel, mode: str, packs: Sequence[Any], turn: int) -> Result:
    """Each turn has a pack's documents in another order, which is new to every cache of offsets.

    Our planning counts, and so does a balanced cut. A cut in zigzag is made beforehand. One more
    pack runs first, and stands for the step before.
    """
    size, rank = gpt.config.context_parallel_size, parallel_state.get_context_parallel_rank()
    whole = {"tokens": torch.randint(gpt.vocab_size, (1, ROWS * size), device="cuda")}
    in_turn = [np.roll(packs[0][::-1], turn), *(np.roll(pack, turn) for pack in packs)]
    offsets = [[0, *accumulate(pack.tolist())] for pack in in_turn]

    def cut(index: int, layout: str) -> tuple[dict[str, Any], Any]:
        return shard_packed_batch(whole, offsets[index], size, rank, layout=layout)

    in_zigzag = [cut(index, ZIGZAG) for index in range(len(offsets)) if mode != BALANCED]
    marks = [torch.cuda.Event(enable_timing=True) for _ in offsets]

    def steps() -> None:
        for index, mark in enumerate(marks):
            batch, params = cut(index, BALANCED) if mode == BALANCED else in_zigzag[index]
            tokens = batch["tokens"]
            losses = gpt(tokens, None, None, labels=tokens, packed_seq_params=params)
            (losses * batch["loss_mask"]).sum().backward()
            gpt.zero_grad()
            mark.record()

    forget_packs()  # Another rank may have dealt the same ones.
    mib = peak_mib(steps)
    marks[-1].synchronize()
    return Result(np.array([start.elapsed_time(end) for start, end in pairwise(marks)]), mib)


def _ms_on(rank: int, size: int, mode: str, packs: list[Ints], rounds: int) -> np.ndarray:
    with megatron_rank(size, rank, GB_PER_S), switch_for(mode, GB_PER_S):
        gpt = built(LLAMA, mode, LAYERS)
        # The first round builds kernels.
        ms = [timed(gpt, mode, packs, turn).ms for turn in range(1 + rounds)][1:]
    return np.median(ms, 0) * LLAMA.layers / LAYERS


def fitted_lines(rounds: int, one_rank: bool, progress: Callable[[str], None]) -> list[Line]:
    """Ours from each pack's slowest rank. Zigzag gives all ranks the same work.

    On packs TE's default, p2p, is far behind its other modes. Dynamic CP needs the smaller sizes.
    """
    # A function that Megatron fuses and torch cannot compile then runs unfused, with a warning.
    torch._dynamo.config.suppress_errors = True
    lines, modes = [], [(BALANCED, CP_SIZE), ("all_gather", CP_SIZE)]
    for mode, size in modes + [("a2a", 1 << power) for power in range(CP_SIZE.bit_length())]:
        packs = across_the_range(PACKS, ROWS * size)
        ranks = range(size) if mode == BALANCED and not one_rank else [size // 2]
        ms = np.max([_ms_on(rank, size, mode, packs, rounds) for rank in ranks], 0)
        lines.append(Line.fitted(mode, size, packs, ms))
        progress(f"{ms.round().astype(int).tolist()} ms fit {lines[-1]}")
    return lines
