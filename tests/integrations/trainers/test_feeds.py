"""What a batch weighs, where it waits for its turn, and when it is planned."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from te_cp_attention import AttentionWork
from te_cp_attention.integrations.transformers.hybrids import take_over_mixers
from te_cp_attention.integrations.transformers.trainers import feeds
from te_cp_attention.integrations.transformers.trainers.work import work_of
from te_cp_attention.runtime import plans
from tests.integrations.trainers.test_runs import EXPERTS, FLAT, PACKING
from tests.support import trainers
from tests.support.hybrid_models import small_hybrid
from tests.support.trainers import Script, cases, model_of, run

PAIR = AttentionWork(1, heads=4, qk_dim=16, v_dim=16).flops(torch.ones(1).numpy())
LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 8, "q_lora_rank": 8}
CHUNKS = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32}
MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}


def pack(*lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": torch.ones_like(positions), "position_ids": positions}


def pairs_in(batch, model):
    work = work_of(model)
    return (work.of_batch(batch, model) - 6 * work.parameters * batch["input_ids"].numel()) / PAIR


@pytest.mark.parametrize(
    ("family", "config", "pairs"),
    [
        ("llama", {}, 2 * (55 + 3)),
        ("mistral", {"sliding_window": 3}, 2 * (27 + 3)),
        ("qwen2", MIXED | {"use_sliding_window": True}, (27 + 3) + (55 + 3)),
        ("llama4_text", CHUNKS, (10 + 10 + 3 + 3) + (55 + 3)),
        ("deepseek_v3", LATENT, 2 * (55 + 3) * (4 * 24 + 3 * 12) / (7 * 16)),
    ],
)
def test_a_pack_weighs_the_pairs_that_each_layer_sees(family, config, pairs):
    model = model_of(Script(family=family, model=config))
    assert pairs_in(pack(10, 2), model) == pytest.approx(pairs)


def test_padding_passes_through_the_weights_alone():
    mask = (torch.arange(10) < torch.tensor([[10], [2]])).long()
    model, rows = model_of(Script()), {"input_ids": mask, "attention_mask": mask}
    assert pairs_in(rows, model) == pairs_in(pack(10, 2), model)


def test_a_batch_that_its_own_call_will_refuse_weighs_as_whole_rows():
    broken = pack(10, 2) | {"cu_seq_lens_q": torch.tensor([3, 1])}
    assert pairs_in(broken, model_of(Script())) == 2 * 78


def test_a_recurrent_layer_sees_no_pairs():
    model = small_hybrid("qwen3_5_text", "sdpa")
    take_over_mixers(model.model)
    kinds = model.config.layer_types
    assert [x.layers for _, x in work_of(model).attention] == [kinds.count("full_attention")]
    assert "linear_attention" in kinds


def test_only_the_experts_that_a_token_reaches_count():
    scripts = Script(), Script(family="mixtral", model=EXPERTS)
    dense, routed = (work_of(model_of(x)).parameters for x in scripts)
    assert routed - dense == 2 * (3 * 32 * 32 + 4 * 32)  # a second MLP and a router, in each layer


def test_batches_are_dealt_before_they_move_to_the_device():
    """The meta device stands in for a GPU, and nothing can be read from it."""
    from accelerate.utils import send_to_device

    script = replace(FLAT, block={"balance_microbatches": True})
    with trainers.process_for(script, True) as folder:
        trainer = trainers.build(script, folder, {})
        loader, feed = trainer.get_train_dataloader(), trainer._run_epoch.func.__self__
        loader.device = meta = torch.device("meta")

        def epoch(train_dataloader):
            return trainer.get_batch_samples(iter(train_dataloader), 2, meta)[0]

        batches = feed.run_epoch(epoch, train_dataloader=loader)
        assert [x["input_ids"].device for x in batches] == [meta, meta]
        assert loader.device == meta and feed.dealer.steps == 1
        with pytest.raises(NotImplementedError, match="meta"):
            send_to_device(next(iter(loader)), "cpu")


def _plans_in_each_call(place, script):
    """The plans that are made while the model runs on each batch, and not between batches."""
    counts, is_ahead, plan, plan_next = [0], [], plans.plan, feeds.Feed.plan_next

    def counted(*arguments):
        counts[-1] += not is_ahead
        return plan(*arguments)

    def ahead(*arguments):
        is_ahead.append(True)
        plan_next(*arguments)
        is_ahead.clear()
        counts.append(0)

    plans.forget_plans()
    with (
        mock.patch.object(plans, "plan", counted),
        mock.patch.object(feeds.Feed, "plan_next", ahead),
    ):
        run(place, replace(script, actions=("train",)).with_args(gradient_accumulation_steps=3))
    return counts[:-1]


PLANNED = {
    "padded": Script(),
    "packing": PACKING.with_args(per_device_train_batch_size=2),
    "zigzag": replace(FLAT, block={"layout": "zigzag"}),
    "chunks": replace(FLAT, family="llama4_text", model=CHUNKS),
    "compiled": FLAT.with_args(torch_compile=True, torch_compile_backend="eager"),
}
WINDOWED = replace(FLAT, family="qwen2", model=MIXED | {"use_sliding_window": True})


@pytest.mark.parametrize("script", cases({"windows": WINDOWED}, PLANNED))
def test_under_cp_only_the_first_batch_of_a_step_is_planned_in_its_own_call(two, script):
    for counts in two.run(2, _plans_in_each_call, script):
        assert [bool(count) for count in counts] == [True, False, False] * 2


@pytest.mark.long
@pytest.mark.parametrize("is_balanced", [False, True])
def test_planning_ahead_can_be_turned_off(two, is_balanced):
    script = replace(FLAT, block={"plan_ahead": False, "balance_microbatches": is_balanced})
    for counts in two.run(2, _plans_in_each_call, script):
        assert [bool(count) for count in counts] == [True] * 6
