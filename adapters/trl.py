"""The trainers of TRL that are served, and what of theirs we wrap or rely on."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

SFT = "trl.trainer.sft_trainer:SFTTrainer"
DPO = "trl.trainer.dpo_trainer:DPOTrainer"
KTO = "trl.trainer.kto_trainer:KTOTrainer"
REWARD = "trl.trainer.reward_trainer:RewardTrainer"
BASE = "trl.trainer.base_trainer:_BaseTrainer"
WITH_REFERENCE, PREFERENCE = (DPO, KTO), (DPO, KTO, REWARD)

PRECOMPUTE, REFERENCE_PASS = "_precompute_ref_logps", "compute_ref_log_probs"
SHARD_REFERENCE = "prepare_fsdp"  # a function in the trainer's module
PARSER, RECIPE_READER = "trl.scripts.utils:TrlParser", "set_defaults_with_config"
# A subclass that overrides one of these makes a loss of its own.
LOSSES = "compute_loss", "_compute_loss"
# Beside those of `Trainer`, the methods that call a model.
STEPS = PRECOMPUTE, REFERENCE_PASS, "_compute_kl_logps"

_OF_A_TRAINER = {
    "compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    "prediction_step": ("model", "inputs", "prediction_loss_only"),
}


def module_of(path: str) -> str:
    return path.partition(":")[0]


def kind_of(trainer: Any) -> str | None:
    """Which of the served trainers it is, if any. This imports nothing."""
    for path in SFT, *PREFERENCE:
        kind = getattr(sys.modules.get(module_of(path)), path.partition(":")[2], ())
        if isinstance(trainer, kind):
            return path
    return None


def hooks_of(kind: str) -> dict[str, tuple[str, ...]]:
    """Each function, and the parameters that must follow its first."""
    hooks: dict[str, tuple[str, ...]] = {f"{kind}.{x}": y for x, y in _OF_A_TRAINER.items()}
    if kind in WITH_REFERENCE:
        hooks[f"{kind}.{PRECOMPUTE}"] = ("dataset",)
        hooks[f"{kind}.{REFERENCE_PASS}"] = "model", "inputs"
        hooks[f"{module_of(kind)}:{SHARD_REFERENCE}"] = ("accelerator",)
    if kind != REWARD:  # Without that head, a trainer reads whole logits.
        hooks[f"{module_of(kind)}:add_fused_lm_head"] = ()
    return hooks


def fused_fields(whole: Mapping[str, Any], batch: Mapping[str, Any]) -> dict[str, Any]:
    """What TRL's fused head returns for `batch`, from its results for each token of whole rows.

    Shards come with `shift_labels`, and so with a result for a row's last token too. Given `labels`
    the head has none, and DPO and KTO count the results from the end of the row.
    """
    fields = dict(whole)
    if batch.get("shift_labels") is None:
        per_token = {name: x for name, x in whole.items() if isinstance(x, Tensor) and x.dim() == 2}
        fields |= {name: x[:, :-1] for name, x in per_token.items()}
    if (count := batch.get("num_items_in_batch")) is None:
        count = whole["label_mask"].sum().clamp(min=1)
    return fields | {"loss": -whole["log_probs"].sum() / count}
