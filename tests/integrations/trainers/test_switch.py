"""What the switch refuses, which layout it picks, and that it leaves nothing behind."""

import os
import pkgutil
import subprocess
import sys
from dataclasses import replace
from functools import partial, wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from te_cp_attention import Partition, functional
from te_cp_attention.config import ConfigError
from te_cp_attention.integrations.transformers import SwitchError, disable, enable, register
from te_cp_attention.integrations.transformers.trainers import calls, checks
from tests.support.hugging_face import small_model
from tests.support.trainers import Script, failure_of, run, streamed_evaluation

PACKING = Script("SFTTrainer").with_args(packing=True)
ROUTED = Script(family="mixtral", model={"output_router_logits": True})


def as_seq2seq(kind, given):
    import transformers

    given["args"].generation_config = None
    return transformers.Seq2SeqTrainer


def overriding(kind, given):
    return type("Mine", (kind,), {"compute_loss": lambda self, model, inputs, **_: 0})


def with_other_data_on_each_rank(kind, given):
    """Of the same shapes and labels."""
    step = dist.get_rank()
    given["train_dataset"] = given["train_dataset"].map(
        lambda x: {"input_ids": [x["input_ids"][0] + step, *x["input_ids"][1:]]}
    )


def with_labelled_padding(kind, given):
    given["data_collator"].label_pad_token_id = 0


def with_prompt_tuning(kind, given):
    from peft import PromptTuningConfig, get_peft_model

    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    given["model"] = get_peft_model(given["model"], tuning)


def as_classifier(kind, given):
    from transformers import LlamaForSequenceClassification

    given["model"] = LlamaForSequenceClassification(given["model"].config)


def as_linear(kind, given):
    given["model"] = torch.nn.Linear(2, 2)


def ignoring_modules(kind, given):
    os.environ["FSDP_IGNORED_MODULES"] = "lm_head"


def with_a_router_loss_of_its_own(is_added, kind, given):
    plain = given["model"].forward

    @wraps(plain)
    def forward(**inputs):
        output = plain(**inputs | {"output_router_logits": False})
        output["aux_loss"] = output.logits.square().mean()
        if is_added:
            output.loss += output.aux_loss
        return output

    given["model"].forward = forward


REFUSED = {
    "Seq2SeqTrainer is not supported": Script(edit=as_seq2seq),
    "Mine overrides compute_loss": Script(edit=overriding),
    "given different batches: input_ids": Script(edit=with_other_data_on_each_rank),
    "tokens of padding": Script(edit=with_labelled_padding),
    "adapter is a PromptTuningConfig": Script(edit=with_prompt_tuning),
    "its head reads the whole sequence": Script(edit=as_classifier),
    "ignored_modules='lm_head'": Script(edit=ignoring_modules),
    "neftune_noise_alpha=5": Script(args={"neftune_noise_alpha": 5}),
    "even_batches=False": Script(args={"accelerator_config": {"even_batches": False}}),
    "dispatch_batches=True": Script(args={"accelerator_config": {"dispatch_batches": True}}),
    "batch_rebalance": Script(args={"train_sampling_strategy": "batch_rebalance"}),
    "cp_comm_type='a2a+p2p'": Script(block={"cp_comm_type": "a2a+p2p"}),
    "does not take aux_loss": replace(ROUTED, edit=partial(with_a_router_loss_of_its_own, False)),
    "changes the result": replace(ROUTED, edit=partial(with_a_router_loss_of_its_own, True)),
    "may or may not count the padding": Script(family="gpt2", collator="left"),
}


@pytest.mark.parametrize("words", REFUSED)
def test_under_cp_both_ranks_refuse(two, words):
    for failure in two.run(2, failure_of, REFUSED[words]):
        assert words in failure


@pytest.mark.long
def test_replicas_refuse_an_evaluation_that_they_cannot_count(four):
    for failure in four.run(4, failure_of, Script(edit=streamed_evaluation), 2):
        assert "eval_dataset is an IterableDataset" in failure


@pytest.mark.parametrize(
    ("words", "script"),
    [
        ("Linear holds no model of transformers", Script(edit=as_linear)),
        ("MambaForCausalLM has no attention layer", Script(family="mamba")),
    ],
)
def test_swapping_nothing_is_an_error(words, script):
    assert f"nothing was swapped: {words}" in failure_of(None, script)


@pytest.mark.parametrize("path", checks.HOOKS)
def test_a_release_that_has_moved_a_hook_is_refused_at_start_up(path, monkeypatch):
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(SwitchError, match=rf"has moved \w+\.{name}\("):
        enable({"enabled": True})


@pytest.mark.parametrize(
    ("oldest", "words"),
    [({"accelerate": "99"}, "accelerate 99 or later"), ({"no-such": "1"}, "no-such .* Install it")],
)
def test_an_old_or_missing_library_is_refused_at_start_up(oldest, words, monkeypatch):
    monkeypatch.setattr(checks, "_OLDEST", oldest)
    with pytest.raises(SwitchError, match=words):
        enable({"enabled": True})


def test_a_release_that_has_changed_a_hook_is_refused_as_the_trainer_is_built(monkeypatch):
    def changed(kind, given):
        monkeypatch.setattr(kind, "training_step", lambda self, inputs: 0)

    failure = failure_of(None, Script(edit=changed))
    assert "has moved Trainer.training_step(model, inputs)" in failure


def layouts_of(place, script):
    with mock.patch.object(Partition, "of_rank", wraps=Partition.of_rank) as spy:
        run(place, replace(script, actions=("train",)))
    return {call.args[-1] for call in spy.call_args_list}


@pytest.mark.parametrize(
    ("script", "layout"),
    [
        (PACKING, "balanced"),
        (Script(), "zigzag"),
        (replace(PACKING, block={"layout": "contiguous"}), "contiguous"),
    ],
)
def test_packs_are_balanced_unless_the_block_says_otherwise(two, script, layout):
    assert two.run(2, layouts_of, script) == [{layout}] * 2


def attention_calls(place, script, switched=True):
    with mock.patch.object(functional, "attend", wraps=functional.attend) as spy:
        run(place, replace(script, actions=("train",)), switched=switched)
    return [(call.args[3].cp_size, call.kwargs["backend"]) for call in spy.mock_calls]


def test_every_layer_of_every_step_runs_on_shards_with_the_blocks_settings(two):
    script = Script(block={"backend": "sdpa"})
    assert two.run(2, attention_calls, script) == [[(2, "sdpa")] * 4] * 2
    assert attention_calls(None, script, switched=False) == []


def test_disable_restores_the_classes_and_a_second_block_is_refused():
    import transformers
    import trl

    before = transformers.Trainer.__init__, trl.SFTTrainer.__init__
    enable({"backend": "sdpa"})
    try:
        assert transformers.Trainer.__init__ is not before[0]
        with pytest.raises(ConfigError, match="already on"):
            enable({"backend": "flash"})
    finally:
        disable()
    assert (transformers.Trainer.__init__, trl.SFTTrainer.__init__) == before


@pytest.mark.long
def test_a_process_that_builds_no_trainer_fails():
    source = "from te_cp_attention.integrations.transformers import enable; enable({})"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 2
    assert "no Trainer of transformers or TRL was built" in done.stderr


def compiles_once(place):
    """Without FSDP, whose hooks break the graph by design."""
    register()
    model = small_model("llama", use_cache=False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    for number, lengths in enumerate([(5, 14), (9, 3, 7), (2, 17)]):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        batch = {"input_ids": positions + 2, "labels": positions + 3, "position_ids": positions}
        losses = []
        for each in compiled, model:
            whole = calls.WholeBatchModel(each, place.group, None, wants_logits=False)
            with torch._dynamo.config.patch(error_on_recompile=number > 1):
                losses.append(whole(**batch).loss)
            whole.release()
        torch.testing.assert_close(*losses)


@pytest.mark.long
@pytest.mark.fullgraph
def test_a_compiled_model_has_no_graph_break_and_new_packs_reuse_its_graph(two):
    two.run(2, compiles_once)
