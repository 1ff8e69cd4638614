"""What would train differently once packs change their replica and their turn."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from te_cp_attention.integrations.dealer import KEY
from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.integrations.foreign import package_of

_REBUILDS = "builds each step's microbatches by itself"
# Fields of a TransformerConfig, with the reason why they must be unset.
_FIELDS = {
    "sequence_packing_scheduler": _REBUILDS,
    "dynamic_context_parallel": _REBUILDS,
    "hybrid_context_parallel": _REBUILDS,
}
# Megatron-LM's arguments that pair a teacher's logits with microbatches by their place alone.
_STORED_LOGITS = (
    *("logits_load_dir", "logits_save_dir"),
    *("logits_load_directory", "logits_save_directory"),  # their names from 0.21 on
)
# The methods of a ProcessGroup that send anything begin with one of these.
_MESSAGES = (
    *("all", "_all", "barrier", "monitored_barrier", "broadcast", "gather"),
    *("recv", "reduce", "_reduce", "scatter", "send"),
)
NEMO = "NeMo fetches its batches and reduces its losses in its own way"


def cannot_deal(what: str, fix: str = "") -> SwitchError:
    advice = f"{fix}, or remove" if fix else "Remove"
    return SwitchError(f"cp_attention.{KEY} is true, but {what}. {advice} that key.")


def _refuse_router(config: Any) -> None:
    if not getattr(config, "num_moe_experts", None):
        return
    if "global_aux_loss" in config.moe_router_load_balancing_type:
        what = (
            "moe_router_load_balancing_type='global_aux_loss' weighs each microbatch by those "
            "beside it and before it"
        )
        raise cannot_deal(what, "Use aux_loss or seq_aux_loss")
    if getattr(config, "moe_enable_routing_replay", False):
        what = "moe_enable_routing_replay=True replays experts in the order of their recording"
        raise cannot_deal(what, "Turn it off")


def refuse_layers(chunks: list[Module]) -> None:
    """Those of a hybrid model have configs of their own."""
    for chunk in chunks:
        for module in chunk.modules():
            _refuse_router(getattr(module, "config", None))


def refuse_config(config: Any) -> None:
    if not config.calculate_per_token_loss:
        what = (
            "calculate_per_token_loss=False: the loss is then normalized in each microbatch, and "
            "not over the whole step"
        )
        raise cannot_deal(what, "Set it to True")
    for name, reason in _FIELDS.items():
        if value := getattr(config, name, None):
            raise cannot_deal(f"{name}={value!r} {reason}", "Turn it off")
    _refuse_router(config)
    graphs = [getattr(config, name, None) for name in ("cuda_graph_impl", "cuda_graph_scope")]
    if "full_iteration" in str(graphs):
        what = "a full_iteration CUDA graph would replay the deal of the step that it captured"
        raise cannot_deal(what, "Capture single layers")


def refuse_step(arguments: dict[str, Any]) -> None:
    """For the arguments of one of Megatron's schedules."""
    if arguments.get("collect_non_loss_data"):
        raise cannot_deal(
            "collect_non_loss_data=True would return outputs of other replicas' packs"
        )
    if package_of(getattr(arguments["forward_step_func"], "__module__", None) or "") == "nemo":
        raise cannot_deal(NEMO)
    for name in "pg_collection", "p2p_communicator":
        if (kind := type(arguments.get(name)).__name__).startswith("MultiModule"):
            raise cannot_deal(f"{name} is a {kind}, whose modules have replicas of their own")
    given = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    for name in _STORED_LOGITS:
        if getattr(given, name, None):
            what = f"--{name.replace('_', '-')} finds each microbatch's logits by its place"
            raise cannot_deal(what, "Distill from a live teacher")


@contextmanager
def reading_alone(waiting: frozenset[int]) -> Iterator[None]:
    """Refuse a message of this thread to a group that has `waiting` ranks, which would hang."""
    reader = get_ident()

    def guarded(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: Any, *args: Any, **kwargs: Any) -> Any:
            if get_ident() == reader and waiting.intersection(dist.get_process_group_ranks(group)):
                what = f"the data iterator communicates with its own replica's ranks ({name})"
                raise cannot_deal(what, "Do that in the forward step")
            return plain(group, *args, **kwargs)

        return method

    with ExitStack() as undo:
        for name, plain in list(vars(dist.ProcessGroup).items()):
            if name.startswith(_MESSAGES):
                undo.callback(setattr, dist.ProcessGroup, name, plain)
                setattr(dist.ProcessGroup, name, guarded(name, getattr(dist.ProcessGroup, name)))
        yield


def require_a_count(outputs: Any) -> Any:
    """For what a script's loss function returns."""
    if len(outputs) == 2:
        what = "the loss function returns no count of tokens, so it normalizes each microbatch"
        raise cannot_deal(what, "Return the summed loss, the count and the report")
    return outputs
