"""verl's own worker, engine and losses on random Megatron layers, against one row at a time."""

import contextlib
import functools
import io
import random
from unittest import mock

import torch
import torch.distributed as dist

from examples.verl_job import ACTOR, export_rank, import_verl

import_verl("cpu")

import verl.utils  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402
from verl.models.mcore import model_forward_fused  # noqa: E402
from verl.utils import tensordict_utils as tu  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass  # noqa: E402
from verl.utils.megatron_utils import unwrap_model  # noqa: E402
from verl.workers.engine_workers import TrainingWorker, TrainingWorkerConfig  # noqa: E402
from verl.workers.utils.losses import value_loss  # noqa: E402

from te_cp_attention.integrations.verl import minibatches, routers  # noqa: E402
from tests.support.megatron_core import packs, stand_ins  # noqa: E402
from tests.support.verl_engine import steps  # noqa: E402
from tests.support.verl_engine.steps import (  # noqa: E402
    BALANCED,
    ENGINE,
    LAYERS,
    SHARED,
    assert_close,
    batch_of,
    step,
    usual,
    worker_for,
)

RECOMPUTE = {f"{LAYERS}.recompute_granularity": "full", f"{LAYERS}.recompute_method": "uniform"}
RECOMPUTE |= {f"{LAYERS}.recompute_num_layers": 1}
EXPERTS = {f"{LAYERS}.num_moe_experts": 4, f"{LAYERS}.moe_router_topk": 2}
ROUTER_LOSSES = EXPERTS | {
    f"{LAYERS}.moe_router_load_balancing_type": "aux_loss",
    f"{LAYERS}.moe_aux_loss_coeff": 0.5,
    f"{LAYERS}.moe_z_loss_coeff": 0.1,
}
TOKENS = len(batch_of()["input_ids"].values())


def _matches(block, changes=(), **sizes):
    """The tokens of the rows for each computed one, on the rank that gets the metrics."""
    expected = usual()
    found, metrics = step(worker_for(block, changes, **sizes), batch_of())
    assert_close(found, expected)
    return metrics and metrics.get("prefix_sharing")


def _assert_shared(sharing, least=2):
    assert sharing is None or sum(sharing) / len(sharing) > least, sharing


@contextlib.contextmanager
def _logged(*phrases):
    with contextlib.redirect_stderr(io.StringIO()) as log:
        yield
    for phrase in phrases * (dist.get_rank() == 0):
        assert phrase in log.getvalue(), log.getvalue()


def check_the_balanced_layout_with_replicas():
    with _logged("cp_size=2, layout=balanced"):
        _matches(BALANCED, cp=2)


def check_shared_prefixes_with_cp_and_scattered_groups():
    with _logged("in a training step, rank 0 computed"):
        _assert_shared(_matches(SHARED, cp=2))


def check_verls_own_zigzag():
    _matches({"enabled": True}, {f"{LAYERS}.calculate_per_token_loss": True}, cp=4)


def check_rows_that_verl_pads():
    _matches({"enabled": True}, {"actor_rollout_ref.model.use_remove_padding": False})


def check_the_contiguous_layout():
    _matches({"layout": "contiguous"}, cp=4)
    _assert_shared(_matches(SHARED | {"layout": "contiguous"}, cp=2))


def check_shared_prefixes_without_cp():
    _assert_shared(_matches(SHARED))


def check_a_pipeline_with_recompute():
    _matches(BALANCED, RECOMPUTE, cp=2, pp=2)
    _assert_shared(_matches(SHARED, RECOMPUTE, cp=2, pp=2))


def check_interleaved_stages_and_padding_to_a_bucket():
    changes = {f"{ENGINE}.virtual_pipeline_model_parallel_size": 2}
    changes |= {f"{ENGINE}.pad_to_length": True, f"{ENGINE}.pad_to_length_bucket": 6}
    _assert_shared(_matches(SHARED, changes, pp=2), least=1.8)


def check_microbatches_of_a_fixed_number_of_rows():
    def changes(rows):
        names = f"{ACTOR}.ppo", "actor_rollout_ref.rollout.log_prob"
        return {f"{x}_micro_batch_size_per_gpu": rows for x in names} | {
            f"{ACTOR}.use_dynamic_bsz": False
        }

    _assert_shared(_matches(SHARED, changes(6), cp=2))
    with _logged("no room for two"):
        _matches(SHARED, changes(1), cp=2)


def check_wrong_positions_would_show():
    expected = usual()
    with packs.wrong_positions():
        found, _ = step(worker_for(SHARED, cp=2), batch_of())
    assert max(steps.errors(found, expected).values()) > 0.1


def check_rows_that_are_alike_in_other_ways():
    """Equal rows, a row that ends inside another, answers that begin alike, and nothing shared."""
    batch = batch_of([(20, (6, 6, 3, 9)), (7, (4,)), (11, (2,)), (5, (1,)), (1, (3,))])
    rows = [row for row in batch["input_ids"].unbind() if len(row) > 20]
    longest = max(rows, key=len)
    for row in rows:
        row.copy_(longest[: len(row)].clone())
    longest[24] += 1 if longest[24] < 9 else -1
    for data in batch, batch_of([(n, (n + 2,)) for n in range(3, 11)]):
        expected = steps.expected_of(data)
        assert_close(step(worker_for(SHARED, cp=2), data)[0], expected)


def check_a_temperature_for_each_row_and_a_window():
    batch, window = batch_of(), {f"{LAYERS}.window_size": [12, 0]}
    batch["temperature"] = torch.tensor([0.7, 0.7, 1.3] * 4)
    expected = step(worker_for({"enabled": True}, window), batch, replicated=True)[0]
    assert_close(step(worker_for(SHARED, window, cp=2), batch)[0], expected)
    assert_close(step(worker_for(SHARED, cp=2), batch)[0], plain := steps.expected_of(batch))
    assert max(steps.errors(expected, plain).values()) > 0.1


def check_the_reference_policy():
    expected, batch = usual(), batch_of()
    worker = worker_for(SHARED, cp=2, role="ref")
    rows = steps.share_of(worker.ref.engine, batch)
    own = tu.assign_non_tensor(tu.index_select_tensor_dict(batch, rows), compute_loss=False)
    output = worker.compute_ref_log_prob(own)
    assert (output is None) == (dist.get_rank() % 2 == 1)
    for name, x in steps.per_token(output, rows).items():
        torch.testing.assert_close(x, expected[name], atol=1e-4, rtol=0)


def check_padded_entries_as_the_older_trainer_sends_them():
    expected, batch = usual(), batch_of()
    prompts, answers = (batch[key].offsets().diff()[:, None] for key in ("prompts", "responses"))
    for key in "prompts", "responses", "response_mask", "loss_mask", "advantages", "old_log_probs":
        batch[key] = batch[key].to_padded_tensor(0)
    left, right = (torch.arange(int(x.max())) < x for x in (prompts, answers))
    batch["attention_mask"] = torch.cat([left.flip(1), right], 1).long()
    tu.assign_non_tensor_data(batch, "indices", batch["attention_mask"].flatten().nonzero())
    tu.assign_non_tensor(batch, uid=[f"row {n}" for n in range(len(batch))])
    found, metrics = step(worker_for(SHARED, cp=2), batch)
    assert_close(found, expected)
    _assert_shared(metrics and metrics["prefix_sharing"])


def check_losses_that_depend_on_the_microbatch_keep_verls():
    for changes, phrase in (
        ({f"{ACTOR}.policy_loss.loss_mode": "geo_mean"}, "loss_mode=geo_mean"),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, "longest answer"),
    ):
        expected = step(worker_for({"enabled": True}, changes, cp=2, room=120), batch_of())[0]
        with _logged("kept verl's microbatches", phrase):
            found = step(worker_for(SHARED, changes, cp=2, room=120), batch_of())[0]
        assert_close(found, expected)


def check_losses_that_are_sums_over_rows():
    for mode, sums in ("gspo", "seq-mean-token-mean"), ("cispo", "seq-mean-token-sum"):
        changes = {f"{ACTOR}.policy_loss.loss_mode": mode, f"{ACTOR}.loss_agg_mode": sums}
        expected = steps.expected_of(batch_of(), changes)
        found, metrics = step(worker_for(SHARED, changes, cp=2), batch_of())
        assert_close(found, expected)
        _assert_shared(metrics and metrics["prefix_sharing"])


def _on_one_rank(changes, **sizes):
    """Megatron's own routers in verl's own packs. Its local attention takes none: we stand in."""
    return step(worker_for({"enabled": True}, changes, **sizes), batch_of(), replicated=True)[0]


def check_the_routers_losses():
    def found(block, changes, **sizes):
        return step(worker_for(block, changes, room=160, **sizes), batch_of(), replicated=True)[0]

    per_token = ROUTER_LOSSES | {f"{LAYERS}.calculate_per_token_loss": True}
    expected = _on_one_rank(per_token, room=160)
    assert_close(found(BALANCED, per_token, cp=4), expected)
    with _logged("aux_loss depends"):
        assert_close(found(SHARED, per_token | RECOMPUTE, cp=2, pp=2), expected)
    with mock.patch.object(routers.Routers, "_take_over"):
        assert max(steps.errors(found(SHARED, per_token, cp=4), expected).values()) > 0.01
    by_mean = ROUTER_LOSSES | {f"{LAYERS}.moe_router_load_balancing_type": "seq_aux_loss"}
    expected = _on_one_rank(by_mean, room=160)
    assert_close(found(SHARED, by_mean), expected)
    assert_close(found(SHARED | {"layout": "contiguous"}, by_mean, cp=4), expected)


def check_the_z_loss_in_regrouped_microbatches():
    for is_per_token in True, False:
        changes = EXPERTS | {f"{LAYERS}.moe_z_loss_coeff": 0.1}
        changes |= {f"{LAYERS}.calculate_per_token_loss": is_per_token}
        expected = step(worker_for({"enabled": True}, changes), batch_of())[0]
        found, metrics = step(worker_for(SHARED, changes), batch_of())
        assert_close(found, expected)
        _assert_shared(metrics["prefix_sharing"], least=2 if is_per_token else 0)


def check_the_tally_for_the_experts_bias():
    changes = EXPERTS | {f"{LAYERS}.moe_router_enable_expert_bias": True}
    changes |= {f"{LAYERS}.moe_router_score_function": "sigmoid"}

    def tally(block, **sizes):
        worker = worker_for(block, changes, **sizes)
        engine, batch = worker.actor.engine, batch_of()
        engine.tf_config.finalize_model_grads_func = None  # which would use the tally up
        own = tu.index_select_tensor_dict(batch, steps.share_of(engine, batch))
        steps.gradients_in(engine, lambda: worker.actor.train_batch(own))
        layers = unwrap_model(engine.module)[0].decoder.layers
        counts = torch.stack([layer.mlp.router.local_tokens_per_expert for layer in layers])
        dist.all_reduce(counts)
        return counts

    expected = tally({"enabled": True})
    assert expected.sum() == 4 * 2 * TOKENS
    assert tally(SHARED, cp=2).equal(expected)


def check_sequence_parallelism_with_experts():
    def norm(_, config, hidden_size, eps, **__):
        """Megatron's local norm refuses sequence parallelism."""
        module = torch.nn.RMSNorm(hidden_size, eps)
        module.weight.sequence_parallel = True
        return module

    changes = ROUTER_LOSSES | {f"{LAYERS}.calculate_per_token_loss": True}
    # verl pads no row of an even length here, and so its routers see the same tokens.
    batch = batch_of([(20, (2, 8, 6)), (11, (5, 3, 9)), (6, (2, 6))])
    with mock.patch.object(WrappedTorchNorm, "__new__", norm):
        expected, found = (
            step(worker_for(block, changes, tp=2, cp=cp, room=200), batch, replicated=True)[0]
            for block, cp in (({"enabled": True}, 1), (SHARED, 2))
        )
    assert_close(found, expected)


def check_the_critic():
    batch = batch_of()
    batch["values"], batch["returns"] = batch["old_log_probs"] / 9, batch["advantages"]
    tu.assign_non_tensor(batch, max_token_len_per_gpu=40, compute_loss=False)

    def critic(block, cp):
        steps.afresh()
        export_rank()
        changes = {
            "critic.megatron": steps.config_for(None, cp=cp).actor_rollout_ref.actor.megatron
        }
        changes["critic.optim"] = steps.config_for(None).actor_rollout_ref.actor.optim
        config = omega_conf_to_dataclass(steps.config_for(block, changes).critic)
        parts = {"model_config": config.model, "engine_config": config.engine}
        parts |= {"optimizer_config": config.optim, "checkpoint_config": config.checkpoint}
        worker = TrainingWorker(TrainingWorkerConfig(model_type="value_model", **parts))
        worker.reset()
        worker.set_loss_fn(functools.partial(value_loss, config=config))
        return worker

    stock = critic(None, 1)
    expected = steps.row_by_row(stock, batch, lambda _, x: {"values": x[:, 0]}, stock.loss_fn)
    for block in BALANCED, SHARED:
        worker = critic(block, 2)
        rows = steps.share_of(worker.engine, batch)
        own = tu.index_select_tensor_dict(batch, rows)
        found = steps.per_token(worker.infer_batch(own), rows)
        found |= steps.gradients_in(worker.engine, functools.partial(worker.train_batch, own))[0]
        assert_close(found, expected)


def check_fused_kernels():
    def stand_in(hidden, weight, labels, temperature, *_):
        """For verl's Triton kernel."""
        scores = (hidden[:, 0] @ weight.T / temperature).log_softmax(-1)
        return scores.gather(1, labels.T)[:, 0], -(scores.exp() * scores).sum(-1)

    changes = {"actor_rollout_ref.model.use_fused_kernels": True}
    with mock.patch.object(model_forward_fused, "linear_cross_entropy", wraps=stand_in) as kernel:
        _matches(BALANCED, changes, cp=2)
        _assert_shared(_matches(SHARED, changes, cp=2))
    assert kernel.called


def check_distillation_from_a_teachers_top_k():
    from verl.trainer.distillation import distillation_ppo_loss

    batch = batch_of()
    teacher = torch.randn(TOKENS, steps.VOCABULARY, generator=torch.Generator().manual_seed(1))
    top, offsets = teacher.log_softmax(-1).topk(4), batch["input_ids"].offsets()
    for key, x in ("teacher_logprobs", top.values), ("teacher_ids", top.indices):
        batch[key] = torch.nested.nested_tensor_from_jagged(x, offsets)
    changes = {"distillation.distillation_loss.loss_mode": "forward_kl_topk"}

    def gradients(block, **sizes):
        worker = worker_for(block, **sizes)
        loss = steps.config_for(None, changes).distillation.distillation_loss
        teachers = mock.Mock(distillation_loss=omega_conf_to_dataclass(loss))
        settings = worker.loss_fn.keywords | {"distillation_config": teachers}
        worker.set_loss_fn(functools.partial(distillation_ppo_loss, **settings))
        own = tu.index_select_tensor_dict(batch, steps.share_of(worker.actor.engine, batch))
        tu.assign_non_tensor(own, distillation_use_topk=True, calculate_entropy=False)
        return steps.gradients_in(worker.actor.engine, lambda: worker.actor.train_batch(own))[0]

    assert_close(gradients(BALANCED, cp=2), gradients({"enabled": True}))


def check_the_trainer_keeps_groups_in_their_mini_batch_or_says_so():
    stand_ins.install("aiohttp verl.experimental")  # the trainer's agents and reward servers
    from transfer_queue import KVBatchMeta
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    def prompts_in_all_mini_batches(config):
        """64 prompts with 8 rollouts each, as they finished, on 4 replicas in 4 mini-batches."""
        draw = random.Random(0).randrange
        rows = [(draw(1000), f"{group:x}_{n}_0") for group in range(64) for n in range(8)]
        answers, keys = zip(*sorted(rows), strict=True)
        batch = KVBatchMeta(keys=list(keys), tags=[{"seq_len": 8000 + n} for n in answers])
        trainer = mock.Mock(config=config, **{"_get_required_batch_multiple.return_value": 4})
        trainer.actor_rollout_wg._dispatch_info = {"actor": [0, 1, 2, 3]}
        groups = [key.split("_")[0] for key in PPOTrainer._balance_batch(trainer, batch, {}).keys]
        return len({(at % 128 // 32, group) for at, group in enumerate(groups)})

    def warning_for(config):
        with mock.patch.object(minibatches, "announce") as announce:
            verl.utils.validate_config(config, use_reference_policy=False, use_critic=False)
        return "use_prefix_grouper=True" in str(announce.call_args)

    grouped = {f"{ACTOR}.use_prefix_grouper": True}
    jobs = [steps.config_for(*x) for x in ((SHARED, grouped), (SHARED,), (BALANCED, grouped))]
    assert [warning_for(job) for job in jobs] == [False, True, False]
    together, *parted = map(prompts_in_all_mini_batches, jobs)
    assert together == 64 and parted[0] == parted[1] > 200, (together, parted)


def check_router_replay():
    """It is last, as verl patches Megatron's routers for good."""
    changes = EXPERTS | {f"{LAYERS}.moe_enable_routing_replay": True}
    changes |= {f"{ENGINE}.router_replay.mode": "R2"}

    def recorded_and_replayed(block, **sizes):
        worker, batch = worker_for(block, changes, **sizes), batch_of()
        tu.assign_non_tensor(
            batch, compute_loss=False, mini_batch_size=len(batch), max_token_len_per_gpu=400
        )
        tu.assign_non_tensor(batch, enable_routing_replay=True, use_dynamic_bsz=True)
        engine = worker.actor.engine
        routes = engine.infer_batch(batch.copy())["model_output"]["routed_experts"]
        # Other experts than the router would choose, so that the replay shows.
        others = (routes.values() + 1) % 4
        batch["routed_experts"] = torch.nested.nested_tensor_from_jagged(others, routes.offsets())
        return routes.values(), steps.gradients_in(engine, lambda: worker.actor.train_batch(batch))[
            0
        ]

    routes, expected = recorded_and_replayed({"enabled": True})
    found_routes, found = recorded_and_replayed(BALANCED, cp=4)
    assert found_routes.equal(routes)
    assert_close(found, expected)
