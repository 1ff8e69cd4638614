"""NeMo 2's real GPTConfig, sent through NeMo-Run's real serializer and worker entry point."""

import functools
from types import SimpleNamespace

from tests.support.megatron_core import stand_ins

stand_ins.install(
    """fabric graphviz invoke leptonai libcst onnx paramiko requests toml torchx wget
    nemo.collections.common nemo.lightning.one_logger_callback""",
    bare="nemo.collections.llm nemo.collections.llm.gpt nemo.collections.llm.gpt.model",
)

import nemo_run  # noqa: E402
from nemo.collections.llm.gpt.model.base import GPTConfig  # noqa: E402
from nemo.lightning import MegatronStrategy  # noqa: E402
from nemo.lightning._strategy_lib import set_model_parallel_attributes  # noqa: E402
from nemo_run.core.runners.fdl_runner import fdl_runner_app  # noqa: E402
from nemo_run.core.serialization.zlib_json import ZlibJSONSerializer  # noqa: E402

from te_cp_attention.integrations.megatron import SwitchError  # noqa: E402
from te_cp_attention.integrations.nemo import with_cp_attention  # noqa: E402
from tests.support.megatron_core import steps  # noqa: E402
from tests.support.megatron_core.layers import raises  # noqa: E402
from tests.support.snippets import run_snippet  # noqa: E402

results = []


def small_llama(**fields):
    return GPTConfig(**steps.SMALL_LLAMA | fields)


def holder(**fields):
    return SimpleNamespace(**fields)


def pretrain(model, trainer):
    """Stands in for `llm.pretrain`, since NeMo's trainer runs only on a GPU."""
    model.configure_model = functools.partial(model.config.configure_model, None)
    set_model_parallel_attributes(model, trainer.strategy.parallelism)
    chunks = steps.chunks_of(model.config, model.configure_model)
    results.append((chunks, steps.step(*chunks)))


def _recipe():
    dtype = steps.SMALL["pipeline_dtype"]
    return nemo_run.Partial(
        pretrain,
        model=nemo_run.Config(holder, config=nemo_run.Config(small_llama)),
        trainer=nemo_run.Config(
            holder, strategy=nemo_run.Config(MegatronStrategy, pipeline_dtype=dtype)
        ),
    )


def _run_as_a_worker(recipe):
    fdl_runner_app([ZlibJSONSerializer().serialize(recipe)], standalone_mode=False)
    return results.pop()


def check_a_recipe_carries_the_switch_and_takes_a_step_as_documented():
    recipe = run_snippet("nemo.md", "import with_cp_attention", recipe=_recipe())["recipe"]
    recipe.model.config.rotary_base = 500  # edits still reach the model
    stock = _recipe()
    stock.model.config.rotary_base = 500
    stock_chunks, expected = _run_as_a_worker(stock)
    assert not steps.all_ours(*stock_chunks)  # the launcher's own process stays as it was
    chunks, actual = _run_as_a_worker(recipe)
    assert len(chunks) == 2 and chunks[0].config.recompute_granularity == "full"
    assert steps.all_ours(*chunks) and steps.slots(*chunks)[0].cp_group.size() == 2
    steps.assert_same_step(actual, expected)


def check_a_recipe_that_is_disabled_wrong_or_builds_nothing():
    recipe = _recipe()
    assert with_cp_attention(recipe, {"enabled": False}) is recipe
    with raises(ValueError, "already went through"):
        with_cp_attention(with_cp_attention(recipe, {}), {})
    with raises(SwitchError, "layout is balanced, but NeMo's data step slices zigzag itself"):
        with_cp_attention(recipe, {"layout": "balanced"})
    with raises(SwitchError, "balance_microbatches is true, but NeMo"):
        with_cp_attention(recipe, {"balance_microbatches": True})
    with raises(TypeError, "must be a run.Partial"):
        with_cp_attention(small_llama(), {})
    with raises(SwitchError, "no Megatron-Core model was built"):
        _run_as_a_worker(with_cp_attention(nemo_run.Partial(holder), {}))
