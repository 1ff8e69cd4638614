"""TRL's DPO, KTO and reward trainers, and a loss of one's own, against one process without us."""

import pkgutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from te_cp_attention.adapters import trl
from te_cp_attention.integrations.transformers import token_log_probs
from tests.support.preferences import (
    SHARING,
    as_if_only_the_first_rank_loaded,
    assert_as_on_one_process,
    plain_log_probs,
    preferring,
    watched_run,
    with_its_own_loss,
)
from tests.support.trainers import Script, assert_same_run, cases, failure_of, stock_run

PRECOMPUTED = {"precompute_ref_log_probs": True}
RECOMPUTED = {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}
EXPERTS = {"family": "mixtral", "model": {"router_aux_loss_coef": 0.5, "num_local_experts": 4}}
ONE_LOADS = {
    "change": as_if_only_the_first_rank_loaded,
    "fsdp": {"cpu_ram_efficient_loading": True},
}

SHORT = {
    # Both read each token's log-probability by its place, and not only a row's sum.
    "DPO": preferring("DPO", args={"loss_type": ["sigmoid", "sft"], "ld_alpha": 0.5}),
    "reward": preferring("Reward"),
}
LONG = {
    "DPO, weighted": preferring("DPO", args={"use_weighting": True} | RECOMPUTED),
    "DPO, new LoRA": preferring("DPO", new_lora=True, args=RECOMPUTED),
    "DPO, trained LoRA": preferring("DPO", lora={}),
    "DPO, trained LoRA, tied and kept whole": preferring(
        "DPO", lora={}, model={"tie_word_embeddings": True}, fsdp={"reshard_after_forward": False}
    ),
    "DPO, new LoRA, FSDP's recompute": preferring(
        "DPO", new_lora=True, fsdp={"activation_checkpointing": True}
    ),
    "DPO, precomputed": preferring("DPO", args=PRECOMPUTED),
    "DPO, precomputed with LoRA": preferring("DPO", new_lora=True, args=PRECOMPUTED),
    "DPO, experts": preferring("DPO", **EXPERTS),
    "DPO, windows and tied weights": preferring(
        "DPO", family="gemma2", model={"sliding_window": 5}, args=RECOMPUTED
    ),
    "DPO, learnt positions": preferring("DPO", family="gpt2"),
    "DPO, a synced reference": preferring(
        "DPO", args={"sync_ref_model": True, "ref_model_sync_steps": 1}
    ),
    "DPO, contiguous": preferring("DPO", block={"layout": "contiguous"}),
    "DPO, padded further": preferring("DPO", args={"pad_to_multiple_of": 16, "max_length": 20}),
    "DPO, the first rank loads": preferring("DPO", **ONE_LOADS),
    "DPO, the first rank loads for LoRA": preferring("DPO", True, args=PRECOMPUTED, **ONE_LOADS),
    "DPO, compiled": preferring(
        "DPO",
        args={"torch_compile": True, "torch_compile_backend": "eager", "max_steps": 1},
        eval_examples=4,
    ),
    "KTO": preferring("KTO"),
    "KTO, new LoRA": preferring("KTO", new_lora=True, args=RECOMPUTED),
    "KTO, precomputed": preferring("KTO", args=PRECOMPUTED),
    "KTO, experts": preferring("KTO", **EXPERTS),
    "reward, LoRA": preferring("Reward", new_lora=True, args=RECOMPUTED),
    "reward, centred": preferring("Reward", args={"center_rewards_coefficient": 0.1}, **EXPERTS),
}


@pytest.mark.parametrize("script", cases(SHORT, LONG))
def test_gradients_logs_and_evaluation_are_those_of_one_process(two, script):
    assert_as_on_one_process(two, script, stock_run(script))


@pytest.mark.long
def test_a_hybrid_and_its_reference_run_on_shards(two):
    layers = {"layer_types": ["conv", "full_attention"]}
    script = preferring("DPO", family="lfm2", model=layers, args=RECOMPUTED)
    stock = stock_run(script)
    for seen, calls, _ in two.run(2, watched_run, script):
        assert_same_run(seen, stock)
        assert calls == {(2, False)}


@pytest.mark.long
def test_a_reward_model_with_a_head_of_another_kind_gets_whole_hidden_states(two):
    script = preferring("Reward", family="gpt2")
    assert_as_on_one_process(two, script, stock_run(script), widest=32)


@pytest.mark.long
@pytest.mark.parametrize("name", ["DPO", "KTO", "Reward"])
def test_predictions_and_an_evaluation_before_training(two, name):
    script = preferring(name, actions=("evaluate",), change=with_metrics)
    assert_as_on_one_process(two, script, stock_run(script), widest=50)


def _first_logits(prediction):
    """Padding's logits mean nothing, so it reads those that every row has."""
    logits = prediction.predictions
    return {"squares": float((logits[:, :3] ** 2).mean())}


def with_metrics(kind, given):
    given["compute_metrics"] = _first_logits
    given["args"].per_device_eval_batch_size = 7


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    [
        preferring("DPO"),
        preferring("DPO", args=PRECOMPUTED, block=SHARING),
        # KTO's KL term pairs the rows of a device's batch, and so depends on their number.
        preferring("KTO", new_lora=True, args={"loss_type": "apo_zero_unpaired"} | PRECOMPUTED),
        preferring("Reward", block=SHARING, eval_examples=8),
    ],
    ids=["DPO", "DPO, precomputed", "KTO", "reward"],
)
def test_two_replicas_of_two_ranks(four, script):
    stock = stock_run(script)
    for seen, _, _ in four.run(4, watched_run, script, 2):
        assert_same_run(seen, stock, without=("total_flos",))


@pytest.mark.long
def test_replicas_share_prefixes_without_cp(two):
    script = preferring("DPO", new_lora=True, block=SHARING, eval_examples=8)
    stock = stock_run(script)
    for seen, calls, _ in two.run(2, watched_run, script, 2):
        assert_same_run(seen, stock, without=("total_flos",))
        assert calls == {(1, True)}


@pytest.mark.parametrize(
    "script",
    cases(
        {"plain": Script()},
        {
            "LoRA, recomputed": Script(lora={}, args=RECOMPUTED),
            "capped": Script(family="gemma2"),
            "experts": Script(family="mixtral", model={"output_router_logits": True}),
        },
    ),
)
def test_a_loss_of_ones_own_gathers_log_probabilities(two, script):
    ours, plain = (
        replace(script, edit=partial(with_its_own_loss, x, script))
        for x in (token_log_probs, plain_log_probs)
    )
    stock = stock_run(plain)
    assert_same_run(stock_run(ours), stock)
    assert_as_on_one_process(two, ours, stock, widest=1)


@pytest.mark.parametrize(
    "wrong",
    [
        {"labels": torch.ones(2, 3).long()},
        {"shift_labels": torch.ones(2, 4)},
        {"logits_to_keep": 2},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_token_log_probs_refuses_what_it_would_misread(wrong):
    ids = torch.ones(2, 4).long()
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}="):
        token_log_probs(None, **{"input_ids": ids, "labels": ids} | wrong)


@pytest.mark.parametrize("path", trl.hooks_of(trl.DPO))
def test_a_release_that_has_moved_a_hook_is_refused_as_the_trainer_is_built(path, monkeypatch):
    owner, _, name = path.replace(":", ".").rpartition(".")

    def moved(kind, given):
        monkeypatch.setattr(pkgutil.resolve_name(owner), name, None)

    failure = failure_of(None, preferring("DPO", change=moved, block=SHARING, actions=()))
    assert "has moved" in failure and name in failure
