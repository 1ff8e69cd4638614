"""What would train differently if a shared prefix were computed once, and so is refused."""

import re
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.dropout import _DropoutNd

from ....adapters.transformers import tunes_temperature
from ...errors import SwitchError
from ..heads import has_stock_forward, wrappers_around
from ..objections import (
    adapter_objections,
    decoder_of,
    layer_types,
    mixers_of,
    pack_objections,
    ropes_by_length,
    sparse_layers_of,
)

_FOLLOW_A_TREE = {"full_attention", "sliding_attention", "mlp", "moe"}
_OF_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_prob|jitter")


def cannot_share(reasons: list[str]) -> SwitchError:
    return SwitchError(
        "cp_attention.share_prefixes is true, but a prefix that is computed once would change the "
        f"results: {'. Also, '.join(reasons)}. Or remove that key."
    )


def objections_in_options(trainer: Any) -> Iterator[str]:
    args = trainer.args
    if args.neftune_noise_alpha is not None:
        yield f"neftune_noise_alpha={args.neftune_noise_alpha} draws for each row. Leave it out"
    if args.use_liger_kernel:
        yield "use_liger_kernel=True replaces the model's forward. Leave it out"
    if args.n_gpu > 1:
        yield "DataParallel would part the rows. Launch a process for each GPU"
    if (tp_size := trainer.get_tp_size()) > 1:
        yield f"tp_size={tp_size} is not supported. Set it to 1"


def objections_in_model(head: Any, model: Any) -> Iterator[str]:
    decoder = decoder_of(head)
    if wrappers_around(head, model) or not has_stock_forward(head):
        yield (
            f"{type(model).__name__} has a forward from outside transformers, which may hand its "
            "decoder other rows than the batch's. Use a stock model"
        )
    if mixers := mixers_of(decoder):
        yield f"{type(mixers[0]).__name__} is a recurrent layer, whose state cannot be forked"
    if sparse := sparse_layers_of(decoder):
        yield f"{type(sparse[0]).__name__} is sparse attention, which does not follow a tree"
    if others := sorted(set(layer_types(decoder.config)) - _FOLLOW_A_TREE):
        yield f"its {others[0]} layers do not follow a tree"
    if tunes_temperature(decoder.config):
        yield "the model scales each query by its index in the row"
    for rope in ropes_by_length(decoder.config):
        yield f"rope_type={rope['rope_type']!r} follows the length of the padded rows"
    for reason in *pack_objections(decoder, False, None), *adapter_objections(model):
        yield f"{type(head).__name__} cannot run a tree, as {reason}"


def objections_in_training(head: Any) -> Iterator[str]:
    """Each row would draw its own noise for a prefix. TRL turns some off after we see the model."""
    rates = {"config.attention_dropout": getattr(decoder_of(head).config, "attention_dropout", 0)}
    for path, module in head.named_modules():
        if module.training:
            numbers = {name: x for name, x in vars(module).items() if isinstance(x, float)}
            is_dropout = isinstance(module, _DropoutNd)
            rates |= {
                f"{path}.{x}": y for x, y in numbers.items() if is_dropout or _OF_NOISE.search(x)
            }
    if drawn := [f"{name}={rate}" for name, rate in rates.items() if rate]:
        yield f"{drawn[0]} is dropout or noise, which each row draws for itself. Set it to 0"
