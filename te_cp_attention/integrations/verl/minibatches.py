"""Keep a prompt's rollouts in one mini-batch if the job asks for that, and else say what it loses.

A batch comes in the order in which its rollouts finished, and is cut into optimizer steps as it
lies. Another order trains differently, so that takes verl's own key, which its older trainer reads.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from te_cp_attention.config import load_config
from te_cp_attention.integrations.megatron.inventory import announce


def _shares_prefixes(job: Any) -> bool:
    block = job.actor_rollout_ref.model.get("cp_attention")
    settings = block and load_config({"cp_attention": block})
    return bool(settings and settings.enabled and settings.share_prefixes)


def warning_of_parted_groups(validate_config: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(validate_config)
    def validate(config: Any, *args: Any, **kwargs: Any) -> None:
        validate_config(config, *args, **kwargs)
        if not _shares_prefixes(config):
            return
        actor = config.actor_rollout_ref.actor
        steps = config.data.train_batch_size // actor.ppo_mini_batch_size
        if steps > 1 and (actor.shuffle or not actor.use_prefix_grouper):
            announce(
                f"share_prefixes: verl may part a prompt's rollouts between a batch's {steps} "
                "mini-batches, each of which then computes that prompt. To keep them together, set "
                "actor_rollout_ref.actor.use_prefix_grouper=True, and leave actor.shuffle off.",
                logging.WARNING,
            )

    return validate


def sorting_by_group(balance_batch: Callable[..., Any]) -> Callable[..., Any]:
    """verl's balancing also pads the batch. Its order gives way, as each step is dealt anew."""

    @functools.wraps(balance_batch)
    def balance(trainer: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        job, batch = trainer.config, balance_batch(trainer, batch, *args, **kwargs)
        if _shares_prefixes(job) and job.actor_rollout_ref.actor.use_prefix_grouper:
            # A row's key begins with the random name of its group.
            batch.reorder(sorted(range(len(batch)), key=batch.keys.__getitem__))
        return batch

    return balance
