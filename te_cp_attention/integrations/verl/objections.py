"""What verl asks for that we cannot follow. Each is refused by name, before the first step."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Dropout, Module

from te_cp_attention.adapters import megatron, verl
from te_cp_attention.config import Config
from te_cp_attention.integrations import workers
from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.integrations.megatron.layouts.objections import refuse_own_positions
from te_cp_attention.integrations.verl.routers import balancing_types
from te_cp_attention.layout import ZIGZAG

_NOISE = "hidden_dropout", "attention_dropout", "moe_input_jitter_eps"
_ROUTES_BY_BATCH = (
    "moe_expert_capacity_factor",
    "moe_expert_rank_capacity_factor",
    "moe_router_force_load_balancing",
)
_ONE_DRAW = "would draw once for all the copies of a prompt"
_BY_BATCH = "routes a token by the rest of its microbatch"


def refuse_moved_hooks(moved: list[str]) -> None:
    if moved:
        raise SwitchError(
            f"This verl differs from {verl.RELEASE} where cp_attention hooks it: "
            f"{'; '.join(moved)}. Use that release, or set cp_attention.enabled to false."
        )


def refuse_settings(kind: type, settings: Config) -> None:
    if not verl.is_megatron_engine(kind):
        raise SwitchError(
            f"cp_attention serves only verl's Megatron engine, and this job has a {kind.__name__}. "
            "Launch with model_engine=megatron, or set cp_attention.enabled to false."
        )
    refuse_moved_hooks(verl.moved_hooks())
    if settings.balance_microbatches:
        raise SwitchError(
            "cp_attention.balance_microbatches is true, but verl forms and balances its own "
            "microbatches. Remove the key, and set actor.use_dynamic_bsz=True."
        )
    if settings.share_prefixes and settings.layout == ZIGZAG:
        raise SwitchError(
            "cp_attention.share_prefixes is true, but Megatron's RoPE finds no tree's positions in "
            "layout: zigzag. Remove the layout key."
        )
    if settings.share_prefixes and settings == workers.inherited(workers.MEGATRON):
        raise SwitchError(
            "verl takes share_prefixes only from the job's own config. Launch it without `run` or "
            "`enable`, and with +cp_attention.share_prefixes=true."
        )


def _refuse(settings: Config, objections: Iterable[str]) -> None:
    key = "share_prefixes is true" if settings.share_prefixes else f"layout is {settings.layout}"
    if what := next(iter(objections), None):
        raise SwitchError(f"cp_attention.{key}, but {what}. Change that, or remove the key.")


def refuse_padded_rows(options: Any, settings: Config) -> None:
    needs_packs = settings.share_prefixes or options.context_parallel_size > 1
    if needs_packs and not options.use_remove_padding:
        raise SwitchError(
            "cp_attention needs packed rows for context parallelism and for share_prefixes, but "
            "model.use_remove_padding is False. Set it to True: our attention takes packs in any "
            "model."
        )


def refuse_job(engine: Any, settings: Config) -> None:
    """Before the model is built."""
    _refuse(settings, _against_job(engine, settings))


def refuse_model(engine: Any, chunks: list[Module], settings: Config) -> None:
    for chunk in chunks:
        _refuse(settings, _against_packing(engine, chunk))
        if settings.share_prefixes:
            refuse_own_positions(chunk.config)
            _refuse(settings, _against_sharing(chunk, not engine.engine_config.forward_only))


def refuse_batch(data: Any, settings: Config) -> None:
    from verl.utils.tensordict_utils import get_non_tensor_data

    if get_non_tensor_data(data, "distillation_use_topk", False):
        _refuse(settings, ["top-k distillation gives each copy of a token its own targets"])


def _against_job(engine: Any, settings: Config) -> Iterator[str]:
    options, model = engine.engine_config, engine.model_config
    for name in verl.own_steps(engine.stock_class):
        yield f"{engine.stock_class.__name__} has a {name} of its own, which may cut in zigzag"
    if options.dynamic_context_parallel:
        yield "dynamic_context_parallel=True cuts each microbatch by itself"
    if hasattr(model.hf_config, "vision_config"):
        yield "the model takes pictures (it has a vision_config), and so packs its rows by itself"
    if model.mtp.enable and model.mtp.enable_train:
        yield "with mtp.enable_train=True, Megatron weighs that loss by each rank's own tokens"
    if settings.share_prefixes and options.router_replay.mode != "disabled":
        mode = options.router_replay.mode
        yield f"router_replay.mode={mode} gives each copy of a prompt its own experts"


def _against_packing(engine: Any, chunk: Any) -> Iterator[str]:
    if engine._get_context_parallel_layout(chunk) != ZIGZAG:
        yield f"verl cuts {chunk.config.experimental_attention_variant} in a layout of its own"
    if "forward" in vars(chunk):
        yield "the model's forward was replaced, as by use_fused_kernels before megatron-core 0.18"
    if "global_aux_loss" in balancing_types(chunk.config):
        yield "the router's global_aux_loss would count our padding, and a shared token once"


def _against_sharing(chunk: Any, trains: bool) -> Iterator[str]:
    config = chunk.config
    if not megatron.derives_from(chunk, "GPTModel"):
        yield f"the model is a {type(chunk).__name__}, and only a GPTModel follows a tree"
    reasons = dict.fromkeys(_ROUTES_BY_BATCH, _BY_BATCH) | dict.fromkeys(_NOISE * trains, _ONE_DRAW)
    for name, reason in reasons.items():
        if value := getattr(config, name, None):
            yield f"{name}={value} {reason}"
    for name in balancing_types(config).keys() & {"sinkhorn", "quantile_balancing"}:
        yield f"moe_router_load_balancing_type={name} {_BY_BATCH}"
    for name, part in chunk.named_modules():
        kind = type(part)
        if megatron.is_mixer(part):
            yield f"{name} is a recurrent {kind.__name__}, whose state cannot fork"
        if name.endswith(".self_attention") and not kind.__module__.startswith("megatron.core."):
            yield f"{name} is a {kind.__name__}, which may work out positions by itself"
        if trains and isinstance(part, Dropout) and part.p:
            yield f"the dropout {name} {_ONE_DRAW}"
