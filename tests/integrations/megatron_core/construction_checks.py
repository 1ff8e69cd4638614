"""CoreAttention takes its settings from the right place, refuses by name, and saves as TE does."""

import os
from types import SimpleNamespace
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.transformer.enums import AttnBackend

from te_cp_attention import DotProductAttention
from te_cp_attention.integrations.megatron import CoreAttention
from tests.support.megatron_core.layers import (
    CAUSAL,
    LocalAttention,
    assert_matches,
    calling,
    draw_qkv,
    groups,
    local,
    make_config,
    ours,
    raises,
    use_tp2_cp2,
)


def _passed_on(settings, **fields):
    """The keyword arguments that reach DotProductAttention."""
    real = DotProductAttention.__init__
    with mock.patch.object(DotProductAttention, "__init__", autospec=True, side_effect=real) as spy:
        ours(arguments={"settings": settings}, **fields)
    return spy.call_args.kwargs


def check_attention_backend_restricts_only_an_omitted_backend():
    expected = {"auto": "auto", "flash": "flash", "fused": "fused", "unfused": "sdpa"}
    for name, backend in (expected | {"local": "sdpa"}).items():
        omitted = _passed_on({}, attention_backend=AttnBackend[name])
        assert (omitted["backend"], omitted["follow_nvte"]) == (backend, True)
        given = _passed_on({"backend": "auto"}, attention_backend=AttnBackend[name])
        assert (given["backend"], given["follow_nvte"]) == ("auto", False)


def check_a_given_backend_wins_over_the_environment():
    only_flash = {"NVTE_FLASH_ATTN": "1", "NVTE_FUSED_ATTN": "0", "NVTE_UNFUSED_ATTN": "0"}
    with mock.patch.dict(os.environ, only_flash):
        module = ours(1, arguments={"settings": {"backend": "auto"}})
        assert_matches(calling(module), local(), draw_qkv(), 1)
        with raises(Exception, "NVTE_UNFUSED_ATTN"):
            calling(ours(1))(*draw_qkv())


def check_determinism_and_the_other_keys_are_passed_on():
    assert _passed_on({})["deterministic"] is None
    assert _passed_on({}, deterministic_mode=True)["deterministic"] is True
    settings = {"deterministic": False, "check_ranks": True, "link_gb_per_s": 45}
    assert settings.items() <= _passed_on(settings, deterministic_mode=True).items()


def check_a_list_in_megatrons_config_is_read_from_the_first_layer():
    types = ["a2a", "all_gather", "p2p", "a2a"]
    as_0_16_passes = [ours(4, n, {"cp_comm_type": types[n]}, cp_comm_type=types) for n in (1, 2, 3)]
    assert [module.cp_comm_type for module in as_0_16_passes] == ["a2a", "all_gather", "auto"]


def check_rebinding_keeps_a_type_that_the_block_gives():
    given, omitted = ours(arguments={"settings": {"cp_comm_type": "p2p"}}), ours()
    for module in (given, omitted):
        module.set_context_parallel_group(groups(2).cp, None, None, "a2a")
    assert (given.cp_comm_type, omitted.cp_comm_type) == ("p2p", "a2a")


def check_refusals_name_the_setting():
    for field in ("fp8_dot_product_attention", "fp8_multi_head_attention", "batch_invariant_mode"):
        config = make_config()
        setattr(config, field, True)
        with raises(NotImplementedError, f"{field}=True"):
            CoreAttention(config, 1, CAUSAL, "self", pg_collection=groups(1))
    with raises(ValueError, "cp_comm_type='ring'"):
        ours(arguments={"cp_comm_type": "ring"})
    with raises(ValueError, "hierarchical_context_parallel_sizes"):
        ours(2, arguments={"cp_comm_type": "a2a+p2p"})
    with raises(ValueError, "no CP group"):
        ours(arguments={"pg_collection": SimpleNamespace(tp=groups(1).tp)})
    with raises(ValueError, "enabled=false"):
        ours(arguments={"settings": {"enabled": False}})
    with raises(Exception, "num_splits"):
        calling(ours(1, arguments={"num_splits": 2}))(*draw_qkv())


def check_checkpoints_interchange_with_stock_attention():
    use_tp2_cp2()
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    assert ours().sharded_state_dict("core.", (), metadata) == {}

    config = make_config(tensor_model_parallel_size=2, softmax_type="learnable")
    module, stock = (kind(config, 1, CAUSAL, "self") for kind in (CoreAttention, LocalAttention))
    saved, expected = (x.sharded_state_dict("core.", (), metadata) for x in (module, stock))
    assert set(saved) == {"core.softmax_offset", "core._extra_state"}
    sinks = saved["core.softmax_offset"]
    assert sinks.data is module.softmax_offset
    assert sinks.without_data() == expected["core.softmax_offset"].without_data()
    assert module.softmax_offset.tensor_model_parallel

    module.load_state_dict(stock.state_dict())
    assert torch.equal(module.softmax_offset, stock.softmax_offset)
