"""Megatron-LM's real `evaluate` under `--sft`, on releases that average the ranks' means."""

from unittest import mock

import torch
from megatron.training import training

from te_cp_attention.integrations.megatron import disable, enable
from tests.support.megatron_core import packs
from tests.support.megatron_core.packs import PACKS, config_for, documents_of, model_for


class _Options:
    """Stands in for the script's arguments, of which all others are unset."""

    sft, context_parallel_size, seq_length, consumed_valid_samples = True, 4, packs.TOTAL, 0
    micro_batch_size = eval_micro_batch_size = global_batch_size = eval_global_batch_size = 1
    data_parallel_size = gtp_weight_remat_size = eval_iters = 1
    empty_unused_memory_level = 0

    def __getattr__(self, _):
        return None


def _forward_step(remaining, model):
    batch, params = packs.cut_by_megatron(next(remaining))

    def loss_and_report(losses):
        loss, tokens = (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
        return loss, tokens.int(), {"lm loss": torch.stack([loss.detach(), tokens])}

    return packs.call(model, batch, params), loss_and_report


def check_the_validation_loss_does_not_depend_on_the_cut():
    documents = documents_of(PACKS[0])
    whole = packs.on_each_document(config_for(num_layers=1), PACKS[:1])["loss"]
    expected = whole / sum(each["loss_mask"].sum() for each in documents)
    disable()
    unpatched = training.evaluate
    enable({"layout": "balanced"})
    config = config_for(cp=4, num_layers=1)
    chunks = model_for(config)

    def error_of(evaluate):
        with mock.patch.multiple(
            training, get_args=_Options, get_timers=mock.MagicMock, ft_integration=mock.MagicMock()
        ):
            losses, *_ = evaluate(_forward_step, iter([documents]), chunks, None, config)
        return abs(float(losses["lm loss"] / expected) - 1)

    assert error_of(training.evaluate) < 1e-5
    assert error_of(unpatched) > 1e-4
