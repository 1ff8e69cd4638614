"""The releases, trainers and options that the switch refuses, all before the first step."""

import inspect
import pkgutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.version import Version

from ....adapters import trl
from ....config import Config
from ...errors import SwitchError
from ..objections import adapter_objections
from . import sharing

TESTED = "transformers 5.17 to 5.27, accelerate 1.15 and 1.16, and TRL 1.20"
_OLDEST = {"transformers": "5.17", "accelerate": "1.15"}

_TRAINER = "transformers.trainer:Trainer"
_ACCELERATOR = "accelerate:Accelerator"
# Each method that we wrap or rely on, and the parameters that it must begin with.
HOOKS = {
    f"{_TRAINER}.training_step": ("model", "inputs"),
    f"{_TRAINER}.prediction_step": ("model", "inputs", "prediction_loss_only"),
    f"{_TRAINER}.compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    f"{_TRAINER}.evaluation_loop": ("dataloader",),
    f"{_TRAINER}.call_model_init": (),
    f"{_TRAINER}.floating_point_ops": ("inputs",),
    f"{_TRAINER}.get_batch_samples": ("epoch_iterator", "num_batches", "device"),
    f"{_TRAINER}._prepare_for_training": (),
    f"{_TRAINER}._run_epoch": ("model", "epoch", "train_dataloader"),
    f"{_TRAINER}._prepare_inputs": ("inputs",),
    f"{_TRAINER}._prepare_context_parallel_inputs": ("model", "inputs"),
    f"{_TRAINER}._get_num_items_in_batch": ("batch_samples", "device"),
    f"{_TRAINER}._track_num_input_tokens": ("inputs",),
    f"{_ACCELERATOR}._prepare_cp": ("args",),
    f"{_ACCELERATOR}.gather_for_metrics": ("input_data", "use_gather_object"),
}
# An override of one of these might call the model, or count tokens, where we cannot see it.
_STEPS = (
    "training_step",
    "prediction_step",
    "evaluation_loop",
    "get_batch_samples",
    "_get_num_items_in_batch",
    "_prepare_context_parallel_inputs",
    *trl.STEPS,
)
_SERVED = trl.SFT, *trl.PREFERENCE


def _release_of(library: str) -> Version:
    try:
        return Version(Version(version(library)).base_version)
    except PackageNotFoundError:
        raise SwitchError(f"cp_attention needs {library} for a trainer. Install it.") from None


def has_recent_transformers() -> bool:
    return _release_of("transformers") >= Version(_OLDEST["transformers"])


def _check_release(library: str, oldest: str) -> None:
    if (found := _release_of(library)) < Version(oldest):
        raise SwitchError(
            f"cp_attention needs {library} {oldest} or later for this trainer, but {found} is "
            "installed. Upgrade it."
        )


def _check_hooks(hooks: dict[str, tuple[str, ...]]) -> None:
    for path, wanted in hooks.items():
        try:
            found = tuple(inspect.signature(pkgutil.resolve_name(path)).parameters)[1:]
        except (AttributeError, ImportError, TypeError):
            found = None
        if found is None or found[: len(wanted)] != wanted:
            library, name = path.replace(":", ".").partition(".")[0], path.partition(":")[2]
            raise SwitchError(
                f"{library} {version(library)} has moved {name}({', '.join(wanted)}), which "
                f"cp_attention relies on. Install a release that is tested: {TESTED}."
            )


def check_libraries() -> None:
    for library, oldest in _OLDEST.items():
        _check_release(library, oldest)
    _check_hooks(HOOKS)


def cp_size_of(trainer: Any) -> int:
    """Also during a step, when the trainer itself sees only replicas."""
    parallelism = getattr(trainer.accelerator, "of_process", trainer.accelerator).parallelism_config
    return 1 if parallelism is None else parallelism.cp_size


def _is_of_a_library(kind: type) -> bool:
    return kind.__module__.startswith(("transformers.", "trl."))


def objections_in_class(
    kind: type, served: tuple[str, ...], methods: tuple[str, ...], fix: str
) -> Iterator[str]:
    """`served` are the trainers of TRL that may stand beside `Trainer`."""
    for base in kind.__mro__:
        if f"{base.__module__}:{base.__name__}" in (_TRAINER, trl.BASE, *served):
            continue
        if _is_of_a_library(base):
            names = " or ".join(path.partition(":")[2] for path in (_TRAINER, *served))
            yield f"{base.__name__} is not supported. Use {names}"
        elif own := [name for name in methods if name in vars(base)]:
            yield f"{base.__name__} overrides {', '.join(own)}. {fix}"


def own_loss_of(trainer: Any) -> str | None:
    """Which subclass overrides which method that makes the loss, if any."""
    own = (base for base in type(trainer).__mro__ if not _is_of_a_library(base))
    found = (
        f"{x.__name__} overrides {name}" for x in own for name in trl.LOSSES if name in vars(x)
    )
    return next(found, None)


def _objections_in_options(trainer: Any) -> Iterator[str]:
    args, accelerator = trainer.args, trainer.accelerator
    if not accelerator.is_fsdp2:
        yield "FSDP2 is off. Set fsdp=True, with fsdp_config={'version': 2}"
    elif (ignored := accelerator.state.fsdp_plugin.ignored_modules) is not None:
        yield f"FSDP's ignored_modules={ignored!r} would keep one shard's gradients. Leave it out"
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        yield "its model was sharded as it loaded, and not over CP. Leave distributed_config out"
    if (tp_size := accelerator.parallelism_config.tp_size) > 1:
        yield f"tp_size={tp_size} is not supported. Set it to 1"
    if args.neftune_noise_alpha is not None:
        yield (
            f"neftune_noise_alpha={args.neftune_noise_alpha} would scale its noise by a shard's "
            "length. Leave it out"
        )
    if args.use_liger_kernel:
        yield "use_liger_kernel=True replaces the model's forward. Leave it out"
    if not accelerator.even_batches:
        yield "even_batches=False would leave some ranks without a last batch. Leave it out"
    if accelerator.dispatch_batches:
        yield "dispatch_batches=True would give each CP rank another batch. Leave it out"
    if args.train_sampling_strategy == "batch_rebalance":
        yield (
            "train_sampling_strategy='batch_rebalance' would give each CP rank another batch. "
            "Leave it out"
        )


def objections_in_adapters(model: Any) -> list[str]:
    """Of the adapters that can run on shards, only LoRA is known to train rightly under FSDP2."""
    others = [x for x in getattr(model, "peft_config", {}).values() if x.peft_type != "LORA"]
    named = [f"its adapter is a {type(x).__name__}. Use a LoraConfig" for x in others]
    return named or [f"{reason}. Use plain LoRA" for reason in adapter_objections(model)]


def refuse_under_cp(trainer: Any, objections: list[str]) -> None:
    if objections:
        raise SwitchError(
            f"{type(trainer).__name__} cannot run with cp_size={cp_size_of(trainer)}: "
            f"{'. Also, '.join(objections)}. Or run without context parallelism."
        )


def check_trainer(trainer: Any, settings: Config) -> None:
    parallelism = trainer.accelerator.parallelism_config
    if parallelism is not None and parallelism.sp_size > 1:
        raise SwitchError(
            f"sp_size={parallelism.sp_size} puts DeepSpeed's attention where cp_attention puts "
            "ours. Use cp_size instead, or set cp_attention.enabled to false."
        )
    if cp_size_of(trainer) == 1 and not settings.share_prefixes:
        return
    kind = trl.kind_of(trainer)
    fix = "Use the stock methods; a loss of your own can call token_log_probs in compute_loss"
    in_class = list(objections_in_class(type(trainer), _SERVED, _STEPS, fix))
    if cp_size_of(trainer) > 1:
        refuse_under_cp(trainer, [*in_class, *_objections_in_options(trainer)])
    if settings.share_prefixes:
        if kind not in trl.PREFERENCE and own_loss_of(trainer) is None:
            settings.refuse_to_share_prefixes(type(trainer).__name__)
        if reasons := [*in_class, *sharing.objections_in_options(trainer)]:
            raise sharing.cannot_share(reasons)
    if kind is not None:
        _check_hooks(trl.hooks_of(kind))
