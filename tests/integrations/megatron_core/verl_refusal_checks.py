"""Where a verl job's block is read, and what is refused by name."""

from unittest import mock

import torch

from examples.verl_job import actor_of, import_verl

import_verl("cpu")

from megatron.core.transformer.attention import SelfAttention  # noqa: E402
from verl.models.mcore import model_forward_fused, util  # noqa: E402
from verl.utils import tensordict_utils as tu  # noqa: E402
from verl.utils.config import omega_conf_to_dataclass  # noqa: E402
from verl.utils.megatron_utils import unwrap_model  # noqa: E402
from verl.workers.config import HFModelConfig  # noqa: E402
from verl.workers.engine import EngineRegistry, MegatronEngineWithLMHead  # noqa: E402

from te_cp_attention.config import ConfigError, load_config  # noqa: E402
from te_cp_attention.integrations.megatron import CoreAttention, SwitchError, enable  # noqa: E402
from te_cp_attention.integrations.verl import engines, hooks, objections  # noqa: E402
from tests.support.megatron_core.layers import raises  # noqa: E402
from tests.support.verl_engine import steps  # noqa: E402
from tests.support.verl_engine.steps import (  # noqa: E402
    BALANCED,
    ENGINE,
    LAYERS,
    SHARED,
    config_for,
    worker_for,
)

MODEL = "actor_rollout_ref.model"


def _is_swapped(worker):
    return any(isinstance(x, CoreAttention) for x in worker.actor.engine.module[0].modules())


def check_a_job_without_the_block_is_verls_own():
    for block in None, {"enabled": False, "layout": "balanced"}:
        worker = worker_for(block)
        assert type(worker.actor.engine) is MegatronEngineWithLMHead
        assert not _is_swapped(worker)


def check_the_block_reaches_every_model():
    for place in "cp_attention", f"{MODEL}.cp_attention", "actor_rollout_ref.cp_attention":
        config = config_for(None, {place: BALANCED})
        omega_conf_to_dataclass(config.algorithm)
        assert config.critic.model.cp_attention == BALANCED
        # As a rollout server reads it.
        model = omega_conf_to_dataclass(config.actor_rollout_ref.model, HFModelConfig)
        assert model.cp_attention == BALANCED
    with raises(ConfigError, "cp_attention and critic.model.cp_attention differ"):
        omega_conf_to_dataclass(
            config_for(SHARED, {"critic.model.cp_attention": BALANCED}).algorithm
        )
    with raises(ConfigError, "Did you mean 'share_prefixes'"):
        omega_conf_to_dataclass(config_for({"share_prefix": True}).algorithm)


def check_megatrons_switch_is_followed():
    expected = steps.usual()
    steps.afresh()
    enable(BALANCED)
    steps.assert_close(steps.step(actor_of(config_for(None, cp=2)), steps.batch_of())[0], expected)
    steps.afresh()
    enable(SHARED)
    with raises(SwitchError, "only from the job's own config"):
        actor_of(config_for(None))


def check_other_engines():
    model = omega_conf_to_dataclass(config_for(BALANCED).actor_rollout_ref.model)
    with raises(
        SwitchError, "only verl's Megatron engine, and this job has a FSDPEngineWithLMHead"
    ):
        EngineRegistry.new("language_model", "fsdp2", model_config=model)

    class Own(MegatronEngineWithLMHead):
        def forward_step(self, *args):
            return super().forward_step(*args)

    registry = EngineRegistry._engines["language_model"]["megatron"]
    with mock.patch.dict(registry, cuda=Own), raises(SwitchError, "Own has a forward_step of"):
        worker_for(SHARED)
    with raises(SwitchError, "has a MindspeedEngineWithLMHead"):
        engines.served(registry["npu"], load_config(BALANCED))


def check_a_release_that_has_moved_a_hook():
    moved = mock.patch.object(util, "postprocess_thd_engine", lambda output, new: None)
    with moved, raises(SwitchError, "postprocess_thd_engine has lost or gained .*new"):
        worker_for(BALANCED)
    with mock.patch.multiple(hooks, _moved=[], _has_block=False):
        hooks._apply(hooks._hook_registry, "verl.utils")
        omega_conf_to_dataclass(config_for(None).algorithm)
        with raises(SwitchError, "no attribute 'EngineRegistry'"):
            omega_conf_to_dataclass(config_for(BALANCED).algorithm)


def check_what_no_layout_can_follow():
    experts = {f"{LAYERS}.num_moe_experts": 2, f"{LAYERS}.moe_aux_loss_coeff": 0.1}
    for changes, cause in (
        ({f"{MODEL}.use_remove_padding": False}, "use_remove_padding is False"),
        ({f"{MODEL}.override_config.vision_config": None}, "takes pictures"),
        ({f"{MODEL}.mtp.enable": True, f"{MODEL}.mtp.enable_train": True}, "mtp.enable_train"),
        ({f"{LAYERS}.calculate_per_token_loss": False}, "calculate_per_token_loss=False"),
        (experts | {f"{LAYERS}.moe_router_load_balancing_type": "global_aux_loss"}, "global_aux"),
    ):
        with raises(SwitchError, cause):
            worker_for(BALANCED, changes, cp=2)
    older = mock.patch.object(
        model_forward_fused, "_supports_output_processor_hook", lambda _: False
    )
    with older, raises(SwitchError, "use_fused_kernels before"):
        worker_for(BALANCED, {f"{MODEL}.use_fused_kernels": True}, cp=2)
    dynamic = {f"{ENGINE}.dynamic_context_parallel": True, f"{ENGINE}.max_seqlen_per_dp_cp_rank": 9}
    # This megatron-core cannot form its groups.
    no_groups = mock.patch.object(MegatronEngineWithLMHead, "_init_device_mesh")
    with no_groups, raises(SwitchError, "dynamic_context_parallel=True"):
        steps.afresh()
        config = config_for(SHARED, dynamic).actor_rollout_ref
        model, actor = map(omega_conf_to_dataclass, (config.model, config.actor))
        EngineRegistry.new(
            "language_model", "megatron", model, actor.engine, None, None
        ).initialize()
    with raises(SwitchError, "verl forms and balances its own"):
        worker_for({"balance_microbatches": True})


def check_what_sharing_would_change():
    experts = {f"{LAYERS}.num_moe_experts": 2}
    for changes, cause in (
        ({f"{LAYERS}.hidden_dropout": 0.1}, "hidden_dropout=0.1 would draw once"),
        ({f"{LAYERS}.attention_dropout": 0.1}, "attention_dropout=0.1 would draw once"),
        (experts | {f"{LAYERS}.moe_input_jitter_eps": 0.1}, "moe_input_jitter_eps"),
        (experts | {f"{LAYERS}.moe_expert_capacity_factor": 1.0}, "moe_expert_capacity_factor"),
        (experts | {f"{LAYERS}.moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn routes"),
        ({f"{LAYERS}.mtp_num_layers": 1}, "mtp_num_layers=1"),
    ):
        with raises(SwitchError, cause):
            worker_for(SHARED, changes)
    with raises(SwitchError, "layout: zigzag"):
        worker_for(SHARED | {"layout": "zigzag"})
    replay = mock.patch("verl.workers.engine.megatron.transformer_impl.apply_router_replay_patch")
    with replay, raises(SwitchError, "router_replay.mode=R3"):
        worker_for(SHARED, {f"{ENGINE}.router_replay.mode": "R3"})
    worker = worker_for(SHARED)
    with raises(SwitchError, "top-k distillation"):
        worker.compute_log_prob(tu.assign_non_tensor(steps.batch_of(), distillation_use_topk=True))
    engine = worker.actor.engine
    (chunk,) = unwrap_model(engine.module)
    mixer = type("MambaMixer", (torch.nn.Module,), {"__module__": "megatron.core.ssm"})
    own = object.__new__(type("OwnAttention", (SelfAttention,), {"__module__": __name__}))
    vars(own).update(vars(chunk.decoder.layers[0].self_attention))
    for name, part, cause in (
        ("adapter", torch.nn.Dropout(0.05), "the dropout decoder.layers.0.adapter"),
        ("mixer", mixer(), "recurrent MambaMixer"),
        ("self_attention", own, "is a OwnAttention"),
    ):
        parts = chunk.decoder.layers[0]._modules
        with mock.patch.dict(parts, {name: part}), raises(SwitchError, cause):
            objections.refuse_model(engine, [chunk], engine.cp_attention)
