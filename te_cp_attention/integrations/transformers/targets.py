"""Signs that a call's targets are not the next tokens of its real ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...plan.runs import expand_runs
from .host import host_function, on_host
from .markers import Flags
from .rows import Row
from .shards import ONE_BATCH, Planes

IGNORED = -100


def ignored_in(given: Mapping[str, Any]) -> int:
    """The label that marks a token without a target."""
    return IGNORED if given.get("ignore_index") is None else given["ignore_index"]


def targets_of(given: Mapping[str, Any]) -> Tensor | None:
    """Of whole rows, shifted exactly as a model's own loss would, so that the same tokens count."""
    if given.get("shift_labels") is not None:
        return given["shift_labels"]
    labels = given.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != 2:
        return None
    return pad(labels[:, 1:], (0, 1), value=ignored_in(given))


def unshifted(labels: Tensor | None, input_ids: Tensor | None) -> Tensor | None:
    """A shard's `labels` if they repeat its tokens, for `check_targets_of_shards` to refuse.

    Any others may be shifted already, and then none counts as a target.
    """
    if labels is None or input_ids is None:
        return None
    labels = labels.to(input_ids.device).long()
    return torch.where(((labels == input_ids) | (labels < 0)).all(), labels, IGNORED)


def _refuse_padding(is_real: Flags, has_target: Flags) -> None:
    """In transformers' attention, padding sees the text before it. In ours it sees nothing.

    Both are `[rows, tokens]`.
    """
    trained = has_target & padding_after_text(is_real)
    before_text = trained[:, :-1] & is_real[:, 1:]
    if count := trained.sum() - before_text.sum():
        raise ValueError(
            f"labels train on {count} tokens of padding, whose logits mean nothing. Set labels "
            f"to {IGNORED} wherever attention_mask is 0."
        )
    if count := before_text.sum():
        raise ValueError(
            f"labels would predict the first token of {count} documents from the padding before "
            f"it, whose logits mean nothing. Set the label of each such token to {IGNORED}."
        )


def padding_after_text(is_real: Flags) -> Flags:
    return ~is_real & (is_real.cumsum(1) > 0)


def refuse_targets_in_padding(given: Mapping[str, Any]) -> None:
    """`given` holds whole rows."""
    mask, targets = given.get("attention_mask"), targets_of(given)
    if isinstance(mask, Tensor) and isinstance(targets, Tensor) and mask.shape == targets.shape:
        on_host(_refuse_targets_in_padding, 0, mask, targets, ignored_in(given))


@host_function
def _refuse_targets_in_padding(mask: Tensor, targets: Tensor, ignored: int) -> None:
    _refuse_padding((mask != 0).cpu().numpy(), (targets != ignored).cpu().numpy())


def _pairs(row: Row, planes: Planes) -> Any:
    """A column for each token that has a target and a successor in its document.

    Its rows are the target, the token itself, its successor, the token that is stored after it,
    and whether the successor lies elsewhere.
    """
    ids, targets, local = planes.ids.ravel(), planes.targets.ravel(), planes.ids.shape[1]
    stored = row.ownership.places()
    earlier = expand_runs(row.starts, row.lengths - 1)
    here, after = stored[earlier], stored[earlier + 1]
    is_seam = here // local != after // local
    columns = np.stack([targets[here], ids[here], ids[after], np.roll(ids, -1)[here], is_seam])
    return columns[:, (columns[0] >= 0) & (columns[2] >= 0)]


def real_tokens(row: Row) -> Flags:
    is_real = np.zeros(row.ownership.tokens, bool)
    is_real[expand_runs(row.starts, row.lengths)] = True
    return is_real


def _has_target(row: Row, planes: Planes) -> Flags:
    return planes.targets.ravel()[row.ownership.places()] >= 0


def check_targets_of_shards(rows: list[Row], planes: list[Planes]) -> None:
    """Targets need not be next tokens at all, so only those that follow a known mistake count."""
    has_target = np.stack(list(map(_has_target, rows, planes)))
    _refuse_padding(np.stack(list(map(real_tokens, rows))), has_target)
    target, own, following, stored_next, is_seam = np.hstack(list(map(_pairs, rows, planes)))
    is_broken, is_inside = target != following, is_seam == 0
    if is_broken.sum() > 1 and (target == own).all():
        raise ValueError(
            "shift_labels, or the labels of a module around the model, repeat input_ids. They were "
            "never shifted, and would be wrong if shifted inside each shard. Shard "
            "shift_labels(labels) instead."
        )
    if not is_inside.any() or not is_broken.any():
        return
    if (target == stored_next).all():
        raise ValueError(
            "shift_labels was shifted inside each shard, which gives wrong targets. Shift the "
            "whole rows, and shard afterwards."
        )
    if not is_broken[is_inside].any() and is_broken.sum() > 1:  # One odd target is no evidence.
        raise ValueError(
            f"The CP ranks hold shards of different texts: at {is_broken.sum()} places, "
            "shift_labels on one rank is not the next token of input_ids on the other. "
            f"{ONE_BATCH}"
        )
