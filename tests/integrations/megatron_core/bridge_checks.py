"""Megatron-Bridge's real provider, builder and override code, on the file in configs/."""

import dataclasses
import functools
import logging
import tempfile
from pathlib import Path
from unittest import TestCase, mock

import torch

from tests.support.megatron_core import stand_ins

stand_ins.install(
    # The first needs triton. The rest are for parts of the training step that do not run here.
    """megatron.core.ssm.ops.mamba2.batch_invariant_decode modelopt
    megatron.bridge.training.config megatron.bridge.training.global_batch_packing
    megatron.bridge.training.losses megatron.bridge.training.post_training
    megatron.bridge.training.state megatron.bridge.training.utils.flop_utils""",
    bare="""megatron.bridge megatron.bridge.training megatron.bridge.models
    megatron.bridge.models.gpt megatron.bridge.models.conversion""",
)

from megatron.bridge.models import gpt_provider  # noqa: E402
from megatron.bridge.models.gpt import gpt_builder  # noqa: E402
from megatron.bridge.models.transformer_config import TransformerConfig  # noqa: E402
from megatron.bridge.training import gpt_step  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer.enums import AttnBackend  # noqa: E402

from te_cp_attention.config import ConfigError  # noqa: E402
from te_cp_attention.integrations.bridge import process_config_with_overrides  # noqa: E402
from te_cp_attention.integrations.megatron import layer_spec  # noqa: E402
from tests.support.megatron_core import packs, steps  # noqa: E402
from tests.support.megatron_core.layers import LocalAttention, raises  # noqa: E402
from tests.support.snippets import run_snippet  # noqa: E402

FILE = "configs/bridge_llama.yaml"


@dataclasses.dataclass
class Recipe:
    """Stands in for Bridge's ConfigContainer, which imports its whole training stack."""

    model: object


def _provider(**fields):
    spec = gpt_provider.local_layer_spec
    return gpt_provider.GPTModelProvider(**steps.SMALL_LLAMA, transformer_layer_spec=spec, **fields)


def _provide(provider):
    def build(pre_process, post_process, vp_stage=None):
        provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        return provider.provide(pre_process, post_process, vp_stage)

    provider.finalize()
    return steps.chunks_of(provider, build)


@functools.cache
def _stock_step():
    return steps.step(*_provide(_provider()))


def check_a_provider_takes_a_step_as_documented():
    expected = _stock_step()
    cfg = run_snippet("nemo.md", "integrations.bridge", cfg=Recipe(_provider()))["cfg"]
    chunks = _provide(cfg.model)
    assert len(chunks) == 2 and cfg.model.recompute_granularity == "full"
    assert [slot.cp_comm_type for slot in steps.slots(*chunks)] == ["all_gather"] * 2
    assert steps.slots(*chunks)[0].cp_group.size() == 2
    steps.assert_same_step(steps.step(*chunks), expected)


def check_a_builder_takes_a_step_even_with_the_local_attention_backend():
    expected = _stock_step()
    inner = {field.name for field in dataclasses.fields(TransformerConfig)}
    fields = steps.SMALL_LLAMA | {"attention_backend": AttnBackend.local}
    config = gpt_builder.GPTModelConfig(
        transformer=TransformerConfig(**{k: v for k, v in fields.items() if k in inner}),
        transformer_layer_spec=gpt_builder.local_layer_spec,
        **{k: v for k, v in fields.items() if k not in inner},
    )
    config = process_config_with_overrides(Recipe(config), FILE).model
    config.transformer.finalize()

    def build(pre_process, post_process, vp_stage):
        groups = ProcessGroupCollection.use_mpu_process_groups()
        builder = gpt_builder.GPTModelBuilder(config)
        return builder.build_model(groups, pre_process, post_process, vp_stage)

    with mock.patch.dict("os.environ", clear=True):  # the stock model set NVTE_* for `auto`
        chunks = steps.chunks_of(config.transformer, build)
        assert steps.all_ours(*chunks)
        steps.assert_same_step(steps.step(*chunks), expected)


def check_a_provider_cannot_undo_the_switch_with_the_local_attention_backend():
    overrides = ["+model.cp_attention.enabled=true", "model.attention_backend=local"]
    provider = process_config_with_overrides(Recipe(_provider()), None, overrides).model
    assert provider.attention_backend is AttnBackend.local
    assert steps.all_ours(*_provide(provider))


def check_a_provider_cannot_undo_layer_spec_with_the_local_attention_backend():
    provider = _provider()
    provider.transformer_layer_spec = layer_spec(gpt_provider.local_layer_spec(provider))
    provider.attention_backend = AttnBackend.local
    assert steps.all_ours(*_provide(provider))


def check_bridges_own_cut_of_a_pack_follows_the_balanced_layout():
    def cut(documents, _):
        loaded = packs.as_loaded(documents)
        unused = torch.tensor([[-1]], dtype=torch.int32)
        offsets = torch.cat([loaded.pop("cu_seqlens_padded"), unused], 1)
        batch = loaded | {"cu_seqlens": offsets}
        group = ProcessGroupCollection.use_mpu_process_groups().cp
        batch = gpt_step._partition_packed_batch_for_cp(batch, group)
        return batch, gpt_step.get_packed_seq_params(batch)

    expected = packs.on_each_document(packs.config_for(num_layers=2), packs.PACKS)
    process_config_with_overrides(Recipe(_provider()), None, ["+cp_attention.layout=balanced"])
    chunks = packs.model_for(packs.config_for(cp=2, pp=2, num_layers=2))
    found = packs.step(chunks, [packs.documents_of(each) for each in packs.PACKS], cut)
    errors = packs.errors(found, expected)
    assert all(error < 1e-4 for error in errors.values()), errors


def check_an_override_turns_the_files_block_off():
    overrides = ["model.cp_attention.enabled=false", "model.context_parallel_size=1"]
    with TestCase().assertNoLogs("megatron.bridge", logging.WARNING), mock.patch("warnings.warn"):
        provider = process_config_with_overrides(Recipe(_provider()), FILE, overrides).model
    assert {type(slot) for slot in steps.slots(*_provide(provider))} == {LocalAttention}


def check_each_form_of_override_and_each_mistake():
    def settings(*overrides, file=FILE):
        with mock.patch("te_cp_attention.integrations.bridge.enable") as enable:
            process_config_with_overrides(Recipe(_provider()), file, overrides)
        return enable.call_args.args[0]

    assert settings("~model.cp_attention.backend").backend is None
    assert settings("++cp_attention.cp_comm_type=[a2a,p2p]").cp_comm_type == ("a2a", "p2p")
    merged = settings("model.cp_attention={deterministic:true}")
    assert (merged.deterministic, merged.backend) == (True, "auto")
    with raises(ConfigError, "unknown key 'backnd'.*Did you mean 'backend'"):
        settings("model.cp_attention.backnd=flash")
    with raises(ConfigError, "Did you mean 'cp_attention'"):
        settings("+model.cp_atention.enabled=false")
    with raises(ConfigError, "No cp_attention block was given"):
        settings(file=None)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "recipe.yaml")
        file.write_text("model:\n\u00a0 ffn_hidden_size: ${model.hidden_size}\n", "utf-16")
        assert settings("model.cp_attention.backend=sdpa", file=file).backend == "sdpa"
        with raises(ConfigError, "recipe.yaml:1: no 'cp_attention' block"):
            settings(file=file)
