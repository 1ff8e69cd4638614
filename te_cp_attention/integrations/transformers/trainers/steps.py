"""Every change that the switch makes to a trainer. They live on that object, not on its class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ....adapters import trl
from ....config import Config
from ..forwards import expecting_pack
from ..heads import wrappers_around
from ..packs import shape_of_pack
from ..targets import refuse_targets_in_padding
from .calls import WholeBatchModel
from .checks import cp_size_of
from .dealing import refuse_to_deal
from .feeds import Feed
from .models import StepModels
from .references import prepare_to_precompute
from .replicas import Replica, drop_repeats
from .swap import head_of, swap_attention

Call = Callable[..., Any]


def _wrap(trainer: Any, name: str, wrapper: Call) -> None:
    setattr(trainer, name, partial(wrapper, getattr(trainer, name)))


def take_over(trainer: Any, settings: Config, on_training: Callable[[], None]) -> None:
    if settings.balance_microbatches:
        refuse_to_deal(trainer)
        _wrap(trainer, "_prepare_for_training", partial(_announced, on_training))
    _wrap(trainer, "call_model_init", partial(_swapped_model, trainer, settings))
    _wrap(trainer, "_prepare_inputs", _checked_inputs)
    models, feed = StepModels(trainer, settings), Feed(trainer, settings)
    _wrap(trainer, "compute_loss", partial(_checked_loss, models))
    has_reference = trl.kind_of(trainer) in trl.WITH_REFERENCE
    plans_ahead = cp_size_of(trainer) > 1 and settings.plan_ahead is not False
    if settings.balance_microbatches or plans_ahead:
        _wrap(trainer, "_run_epoch", feed.run_epoch)
        _wrap(trainer, "get_batch_samples", feed.get_batch_samples)
    if cp_size_of(trainer) > 1 or settings.share_prefixes:
        _wrap(trainer, "training_step", partial(_training_step, models, feed))
        _wrap(trainer, "prediction_step", partial(_prediction_step, models))
        if has_reference:
            _wrap(trainer, trl.REFERENCE_PASS, partial(_reference_pass, models))
    if cp_size_of(trainer) == 1:
        return
    steps = _Steps(trainer, Replica(trainer.accelerator))
    if has_reference:
        _wrap(trainer, trl.PRECOMPUTE, steps.precompute)
    _wrap(trainer, "training_step", steps.as_replica)
    _wrap(trainer, "prediction_step", steps.prediction_step)
    _wrap(trainer, "evaluation_loop", steps.evaluation_loop)
    _wrap(trainer, "_get_num_items_in_batch", steps.count_targets)
    _wrap(trainer, "_track_num_input_tokens", steps.as_replica)
    _wrap(trainer, "floating_point_ops", steps.own_operations)
    trainer.gather_function = steps.replica.gather_for_metrics
    # It would install torch's CP, whose hooks drop the mask and refuse windowed models.
    trainer.accelerator._prepare_cp = _unchanged
    # By default rank 0 alone would read an iterable dataset, and deal its batches to all ranks.
    trainer.accelerator.dataloader_config.dispatch_batches = False
    if trainer.label_smoother is not None and _is_causal_by_name(trainer.model):
        trainer.label_smoother = partial(trainer.label_smoother, shift_labels=True)


def _is_causal_by_name(model: Any) -> bool:
    """Trainer's test of whether to shift labels for smoothing, before FSDP2 renames the class."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    head = head_of(model)
    is_listed = (
        type(head).__name__.removeprefix("FSDP") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    )
    return is_listed and not wrappers_around(head, model)


def _announced(on_training: Callable[[], None], plain: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Before a checkpoint is loaded, since under FSDP that takes an empty step of the optimizer."""
    on_training()
    return plain(*args, **kwargs)


def _unchanged(*objects: Any) -> tuple[Any, ...]:
    return objects


def _swapped_model(trainer: Any, settings: Config, plain: Call, *args: Any, **kwargs: Any) -> Any:
    model = plain(*args, **kwargs)
    swap_attention(trainer, model, settings)
    return model


def _checked_inputs(plain: Call, inputs: Any) -> Any:
    """The model checks its own labels, but a trainer may keep them for a loss of its own."""
    inputs = plain(inputs)
    if isinstance(inputs, Mapping):
        refuse_targets_in_padding(inputs)
    return inputs


def _checked_loss(
    models: StepModels, plain: Call, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    trained = models.trainer.model
    is_wrapped = bool(wrappers_around(head_of(trained), trained))
    pack = shape_of_pack(inputs) if is_wrapped and isinstance(inputs, Mapping) else None
    with expecting_pack(pack):
        result = plain(model, inputs, *args, **kwargs)
    models.check_own_loss()
    if isinstance(model, WholeBatchModel) and isinstance(result, Tensor):
        model.prepare_backward(result)
    return result


def _training_step(
    models: StepModels, feed: Feed, plain: Call, /, model: Any, *args: Any, **kwargs: Any
) -> Any:
    models.refuse_noise()
    with models.taking_whole_batches(model, wants_logits=False) as whole:
        loss = plain(whole, *args, **kwargs)
        if (group := models.group) is not None:
            feed.plan_next(group)  # before the check, which may wait for the GPU
        whole.gradient_watch.check_backward()
    return loss


def _prediction_step(
    models: StepModels,
    plain: Call,
    /,
    model: Any,
    inputs: Any,
    prediction_loss_only: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with models.taking_whole_batches(model, wants_logits=not prediction_loss_only) as whole:
        return plain(whole, inputs, prediction_loss_only, *args, **kwargs)


def _reference_pass(models: StepModels, plain: Call, /, model: Any, inputs: Any) -> Any:
    with models.taking_whole_batches(model, wants_logits=False) as whole:
        return plain(whole, inputs)


@dataclass(eq=False)
class _Steps:
    """Under CP: the methods in which a trainer counts ranks, or gathers from them."""

    trainer: Any
    replica: Replica
    counted_all_replicas: bool = False

    def as_replica(self, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
        before, self.trainer.accelerator = self.trainer.accelerator, self.replica
        try:
            return plain(*args, **kwargs)
        finally:
            self.trainer.accelerator = before

    def _over_examples(self, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
        """For a loop that gathers a result for each example, of which it drops the repeats."""
        self.replica.is_evaluating = True
        try:
            return self.as_replica(plain, *args, **kwargs)
        finally:
            self.replica.is_evaluating = False

    def prediction_step(
        self, plain: Call, /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.counted_all_replicas = False
        self.replica.note_size(inputs)
        loss, *others = self.as_replica(plain, model, inputs, *args, **kwargs)
        if loss is not None and self.counted_all_replicas:
            # Each has a share of one loss. The loop would weigh the shares by their examples.
            loss = self.replica.gather(loss).sum() / self.replica.num_processes
        return loss, *others

    def evaluation_loop(self, plain: Call, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.replica.num_processes > 1:
            drop_repeats(dataloader)
        return self._over_examples(plain, dataloader, *args, **kwargs)

    def precompute(self, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
        prepare_to_precompute(self.trainer)
        return self._over_examples(plain, *args, **kwargs)

    def count_targets(self, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
        count = self.as_replica(plain, *args, **kwargs)
        if count is not None:
            self.counted_all_replicas = self.trainer.args.average_tokens_across_devices
        # transformers 5.27 makes it a float, which FSDP's mixed precision would round to 8 bits.
        return count.long() if isinstance(count, Tensor) else count

    def own_operations(self, plain: Call, /, inputs: Any) -> float:
        """The trainer adds up those of all processes."""
        return plain(inputs) / self.replica.of_process.parallelism_config.cp_size
