"""`enable` swaps what it should, says so, fails when it did nothing, and can be undone."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import SkipTest

import torch
import torch.distributed as dist
from megatron.core import __version__, dist_checkpointing, parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch.nn.modules import module as torch_hooks

from te_cp_attention.adapters.megatron import is_known_release
from te_cp_attention.config import ConfigError
from te_cp_attention.integrations.megatron import (
    CoreAttention,
    SwitchError,
    disable,
    enable,
    verify,
)
from tests.support.megatron_core.layers import CAUSAL, TOKENS, LocalAttention, close, raises
from tests.support.megatron_core.steps import (
    VOCABULARY_SIZE,
    all_ours,
    announcements,
    assert_same_step,
    gpt,
    slots,
    small_config,
    step,
)
from tests.support.snippets import run_snippet

FORKING_SAVER = "filesystem_async.py"


class ModelsOwnAttention(LocalAttention):
    pass


def _layer_with(attention):
    layer = get_gpt_layer_local_spec()
    layer.submodules.self_attention.submodules.core_attention = attention
    return layer


def _all_that_the_switch_touches():
    hooks = torch_hooks._global_forward_pre_hooks, torch_hooks._global_module_registration_hooks
    constructors = LocalAttention.__init__, TransformerLayer.__init__
    variables = {name: value for name, value in os.environ.items() if "NVTE_" not in name}
    return [*map(dict, hooks), constructors, variables, list(sys.meta_path)]


def check_disabled_changes_nothing_and_disable_undoes_everything():
    gpt(small_config())  # the imports of a first model set variables of their own
    before = _all_that_the_switch_touches()
    assert not enable({"enabled": False}).enabled
    assert _all_that_the_switch_touches() == before
    verify()
    run_snippet("megatron.md", "import enable")
    assert all_ours(gpt(small_config()))
    assert _all_that_the_switch_touches() != before
    disable()
    assert _all_that_the_switch_touches() == before
    assert {type(slot) for slot in slots(gpt(small_config()))} == {LocalAttention}


def check_enabling_twice_needs_equal_settings():
    enable({"backend": "sdpa"})
    enable({"cp_attention": {"backend": "SDPA"}})
    for other in ({"backend": "auto"}, {"enabled": False}):
        with raises(ConfigError, "already on with.*backend='sdpa'"):
            enable(other)
    with raises(SwitchError, "no Megatron-Core model was built"):
        verify()


def check_a_stock_class_called_directly_is_swapped():
    enable({})
    module = LocalAttention(small_config(), 3, CAUSAL, "self", 0.25, softmax_scale=0.5)
    assert type(module) is CoreAttention
    assert (module.layer_number, module.attention_dropout, module.softmax_scale) == (3, 0.25, 0.5)


def check_a_subclass_is_left_alone_and_named():
    enable({"backend": "sdpa"})
    layers = [_layer_with(ModelsOwnAttention), _layer_with(LocalAttention)]
    model = gpt(small_config(num_layers=2), TransformerBlockSubmodules(layers))
    assert [type(slot) for slot in slots(model)] == [ModelsOwnAttention, CoreAttention]
    with announcements() as lines:
        step(model)
        verify()
    assert not torch_hooks._global_forward_pre_hooks
    expected = [
        "rank 0 swapped 1 of its 2 attention layers: 1 x DotProductAttention -> "
        "CoreAttention(backend=sdpa, cp_comm_type=auto, cp_size=1)",
        "rank 0 left alone: 1 x ModelsOwnAttention",
    ]
    assert lines == (expected if dist.get_rank() == 0 else [])


def check_a_model_with_nothing_swapped_cannot_take_a_step():
    too_early = gpt(small_config())
    enable({})
    with raises(SwitchError, "only 4 x DotProductAttention. Build it after the switch is on"):
        step(too_early)
    disable()
    enable({})
    own = gpt(small_config(), _layer_with(ModelsOwnAttention))
    for attempt in (verify, lambda: step(own)):
        with raises(SwitchError, "nothing was swapped.*only 4 x ModelsOwnAttention"):
            attempt()


def check_a_checkpoint_crosses_in_both_directions():
    if Path(dist_checkpointing.__file__).with_name("strategies").joinpath(FORKING_SAVER).exists():
        raise SkipTest("this release saves through helper processes that outlive a test's rank")

    def build(seed):
        config = small_config(num_layers=1)
        if hasattr(config, "softmax_type"):
            config.softmax_type = "learnable"
        torch.manual_seed(seed)
        model = gpt(config)
        for parameter in model.parameters():
            parameter.data.normal_(std=0.2)
        return model

    def state(model):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        return model.sharded_state_dict(metadata={"dp_cp_group": group})

    def cross(source, target):
        with tempfile.TemporaryDirectory() as own:
            folder = [own]
            dist.broadcast_object_list(folder)
            dist_checkpointing.save(state(source), folder[0])
            # Beside learnable sinks, TE and we keep an _extra_state that the local class lacks.
            loaded = dist_checkpointing.load(state(target), folder[0], strict="log_unexpected")
            assert not target.load_state_dict(loaded, strict=False).missing_keys
            assert_same_step(step(target, reseed=False), step(source, reseed=False))

    stock = build(0), build(1)
    enable({})
    swapped = build(2), build(3)
    assert all_ours(*swapped)
    cross(stock[0], swapped[0])
    cross(swapped[1], stock[1])


def check_a_list_of_cp_comm_types_gives_each_layer_its_own():
    expected = step(gpt(small_config()))
    enable({})
    types = ["a2a", "all_gather", "all_gather", "a2a"]
    config = small_config(cp=2, cp_comm_type=types)
    model = gpt(config)
    assert [slot.cp_comm_type for slot in slots(model)] == types
    assert config.cp_comm_type is types
    assert_same_step(step(model), expected)


def check_the_documented_layer_spec_and_packed_batch():
    text = torch.arange(21)[None] % VOCABULARY_SIZE
    stock = gpt(small_config())
    documents = [(text[:, a:b], text[:, a + 1 : b + 1]) for a, b in ((0, 7), (7, 20))]
    expected = sum(stock(x, None, None, labels=y.contiguous()).sum() for x, y in documents)

    model = run_snippet("megatron.md", "import layer_spec", config=small_config(cp=2))["model"]
    assert all_ours(model)
    model.load_state_dict(stock.state_dict())
    given = {"tokens": text[:, :-1], "labels": text[:, 1:], "cu_seqlens": [0, 7, 20]}
    given |= {"cp_size": 2, "cp_rank": parallel_state.get_context_parallel_rank()}
    names = run_snippet("megatron-batches.md", "loss_mask", model=model, seq_length=TOKENS, **given)
    loss = names["loss"].detach()
    dist.all_reduce(loss, group=parallel_state.get_context_parallel_group())
    close(loss, expected)


def check_a_layout_is_imposed_only_on_releases_that_we_know():
    if __version__ >= "0.16":
        enable({"layout": "balanced"})
    else:
        with raises(SwitchError, "layout is balanced, but megatron-core .* differs from 0.16"):
            enable({"layout": "balanced"})
        enable({"layout": "zigzag"})
    assert all_ours(gpt(small_config(cp=2, num_layers=1)))


def check_sparse_attention_is_served_only_on_the_release_that_we_know():
    """An empty instance of Megatron's class stands in for one whose owner is not known either."""
    try:
        from megatron.core.transformer.experimental_attention_variant.dsa import DSAttention
    except ImportError:
        raise SkipTest("this release has no sparse attention") from None
    enable({})
    owner, layer = MegatronModule(small_config(cp=2)), DSAttention.__new__(DSAttention)
    torch.nn.Module.__init__(layer)
    owner.core_attention = layer
    reason = "no AbsorbedMLASelfAttention" if is_known_release() else "megatron-core 0.21 is served"
    with raises(SwitchError, f"nothing was swapped.*DSAttention .*{reason}"):
        verify()
