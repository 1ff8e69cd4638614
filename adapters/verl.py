"""Where verl is hooked, and what is known of its losses. Importing this does not import verl."""

import dataclasses
import functools
import importlib
import inspect
from typing import Any

RELEASE = "0.9.1"
CONVERTER, MODEL_CONFIG = "verl.utils.config", "verl.workers.config.model"
ENGINES, PACKING = "verl.workers.engine", "verl.models.mcore.util"
MEGATRON = f"{ENGINES}.megatron.transformer_impl"
TRAINER = "verl.trainer.ppo.v1.trainer_base"
# The configs of a job's models: the actor's and the reference's, the critic's, and that of SFT.
MODEL_NODES = "actor_rollout_ref.model", "critic.model", "model"

_STEP = "self batch_iter model logits_processor_func postprocess_micro_batch_func"
# All of their parameters, since one that we do not know may change the meaning.
_HOOKS = {
    (PACKING, "preprocess_thd_engine"): (
        "input_ids pre_process need_roll use_fp8_padding local_cp_size min_local_rows "
        "pad_to_length_bucket cp_layout"
    ),
    (PACKING, "postprocess_thd_engine"): (
        "output packed_seq_params input_ids batch_size post_process local_cp_size cp_layout"
    ),
    (MEGATRON, "prepare_micro_batches"): (
        "data dp_group num_batches_divided_by same_micro_num_in_dp min_num_micro_batch "
        "use_dynamic_bsz_balance"
    ),
    (MEGATRON, "MegatronEngine.initialize"): "self",
    (MEGATRON, "MegatronEngine.forward_backward_batch"): "self data loss_function forward_only",
    (MEGATRON, "MegatronEngineWithLMHead.forward_step"): _STEP,
    (MEGATRON, "MegatronEngineWithValueHead.forward_step"): _STEP,
    (MEGATRON, "MegatronEngineWithLMHead.postprocess_micro_batch_func"): (
        "self output data forward_only loss_function local_cp_size"
    ),
}

# Each of these is a sum over the rows, divided by a count of the whole step.
_LOSSES, _PPO = "verl.workers.utils.losses", "ppo_loss"
_SUMS_OVER_ROWS = {_PPO, "sft_loss", "value_loss"}
_POLICY_LOSSES = {"vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo"}


def moved_hooks() -> list[str]:
    moved = []
    for (module, name), parameters in _HOOKS.items():
        try:
            function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            moved.append(f"{module}.{name} is missing")
            continue
        found = inspect.signature(function).parameters  # type: ignore[arg-type]
        if odd := found.keys() ^ set(parameters.split()):
            moved.append(f"{module}.{name} has lost or gained {', '.join(sorted(odd))}")
    return moved


def add_field(config_class: Any, name: str) -> None:
    """Hydra calls the class with a config's keys, and OmegaConf checks them against its fields."""
    holder: Any = dataclasses.make_dataclass("Holder", [(name, Any, None)])
    config_class.__dataclass_fields__[name] = holder.__dataclass_fields__[name]
    config_class.__annotations__[name] = Any
    setattr(config_class, name, None)
    original = config_class.__init__

    @functools.wraps(original)
    def initialize(config: Any, *args: Any, **kwargs: Any) -> None:
        vars(config)[name] = kwargs.pop(name, None)
        original(config, *args, **kwargs)

    config_class.__init__ = initialize


def is_megatron_engine(kind: type) -> bool:
    """MindSpeed's engines derive from Megatron's, and bring their own context parallelism."""
    modules = {base.__module__ for base in kind.__mro__}
    return MEGATRON in modules and not any(".mindspeed" in module for module in modules)


def own_steps(kind: type) -> list[str]:
    """The methods of a step that a subclass of verl's engine has replaced."""
    names = "forward_backward_batch", "forward_step", "postprocess_micro_batch_func"
    return [name for name in names if getattr(kind, name).__module__ != MEGATRON]


def why_loss_needs_its_microbatch(loss_function: Any) -> str | None:
    """None if it gives the same step whichever rows share a microbatch."""
    function = getattr(loss_function, "func", loss_function)
    name = getattr(function, "__name__", type(function).__name__)
    if function.__module__ != _LOSSES or name not in _SUMS_OVER_ROWS:
        return f"the loss {name} may depend on them"
    config: Any = getattr(loss_function, "keywords", {}).get("config")
    if name == _PPO:
        mode = config.policy_loss.get("loss_mode", "vanilla") if config else "unknown"
        if mode not in _POLICY_LOSSES:
            return f"loss_mode={mode} may depend on them"
    is_normed = getattr(config, "loss_agg_mode", None) == "seq-mean-token-sum-norm"
    if is_normed and config.loss_scale_factor is None:
        return "without loss_scale_factor, seq-mean-token-sum-norm divides by their longest answer"
    return None
