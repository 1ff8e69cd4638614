"""`balance_microbatches` changes who trains on a batch and when, and nothing else."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from te_cp_attention.config import ConfigError
from te_cp_attention.integrations.transformers import SwitchError, register
from te_cp_attention.integrations.transformers.trainers import switch
from tests.integrations.trainers import test_runs as runs
from tests.integrations.trainers.test_hybrids import QWEN, _runnable
from tests.integrations.trainers.test_models import with_pictures
from tests.integrations.trainers.test_switch import as_seq2seq, overriding
from tests.support import own_losses, stock_trainer, trainers
from tests.support.trainers import Script, assert_same_run, cases, failure_of, run, stock_run

KEY = {"balance_microbatches": True}
TURNS = 3
# TRL takes these in each turn, over the batches that run side by side.
OF_A_TURN = "entropy", "mean_token_accuracy"


def dealt(script):
    return replace(script, block=script.block | KEY)


def accumulating(script, **args):
    return script.with_args(**{"gradient_accumulation_steps": TURNS} | args)


def recording(kind, steps):
    """A trainer class that adds the tokens of each batch that it has trained on to `steps`."""

    def count(trainer, inputs):
        steps.setdefault(trainer.state.global_step, []).append(inputs["input_ids"].tolist())
        return kind.floating_point_ops(trainer, inputs)

    return type("Recording", (kind,), {"floating_point_ops": count})


def recorded_run(place, script, replicas):
    steps = {}

    def edit(kind, given):
        return recording((script.edit and script.edit(kind, given)) or kind, steps)

    with redirect_stderr(io.StringIO()) as errors:
        seen = run(place, replace(script, edit=edit), replicas)
    return seen, steps, errors.getvalue()


def assert_traded(after, before, cp_size):
    """Each has the batches of each step, for each rank."""
    for rank, steps in enumerate(after):
        assert steps == after[rank - rank % cp_size]
    assert after[0].keys() == before[0].keys()
    for step in before[0]:
        both = [sorted(x for steps in each for x in steps[step]) for each in (after, before)]
        assert both[0] == both[1]
    assert any(sorted(after[0][step]) != sorted(before[0][step]) for step in before[0])


def check_against_no_key(pool, script, cp_size, runner=recorded_run):
    before, after = (pool.run(2 * cp_size, runner, x, 2) for x in (script, dealt(script)))
    assert_traded([x[1] for x in after], [x[1] for x in before], cp_size)
    for ours, plain in zip(after, before, strict=True):
        assert_same_run(ours[0], plain[0], without=OF_A_TURN)
    reports = [errors.count("a GPU would wait for") for *_, errors in after]
    assert reports == [1] + [0] * (len(after) - 1)


def without_loss_kwargs(kind, given):
    given["model"].accepts_loss_kwargs = False


FLAT, PADDED = accumulating(runs.FLAT), accumulating(Script(metrics=True))
PACKING = accumulating(runs.PACKING, per_device_train_batch_size=1)
PICTURES = {"remove_unused_columns": False, "learning_rate": 1e-3, "max_steps": 4}
PICTURES |= {"per_device_train_batch_size": 1}
SCRIPTS = {
    "padded": PADDED,
    "packing": PACKING,
    "experts": replace(PADDED, family="mixtral", model=runs.ROUTED, metrics=False),
    "experts in TRL": replace(PACKING, family="mixtral", model=runs.EXPERTS),
    "a mean over each batch": replace(FLAT, edit=without_loss_kwargs),
    "label smoothing": PADDED.with_args(label_smoothing_factor=0.1),
    "LoRA, dft": replace(PACKING.with_args(loss_type="dft"), lora={}),
    "a hybrid": _runnable(replace(FLAT, family=QWEN), is_reference=False),
    "a short last step": accumulating(
        runs.FLAT, gradient_accumulation_steps=5, max_steps=-1, num_train_epochs=2
    ),
    "a stream that ends inside a step": replace(
        FLAT.with_args(
            gradient_accumulation_steps=5,
            max_steps=4,
            accelerator_config={"dispatch_batches": False},
        ),
        edit=runs.streamed,
    ),
    "evaluation between steps": FLAT.with_args(eval_strategy="steps", eval_steps=1),
    "model_init": replace(FLAT.with_args(max_steps=4), edit=runs.by_model_init),
    "pictures": accumulating(Script(edit=partial(with_pictures, "llava")), **PICTURES),
    "pictures on a grid": accumulating(Script(edit=partial(with_pictures, "qwen2_vl")), **PICTURES),
}
LAYOUTS = {name: replace(FLAT, block={"layout": name}) for name in ("zigzag", "contiguous")}
DISPATCHED = replace(
    PADDED, edit=runs.streamed, collator_args={"padding": "max_length", "max_length": 32}
)


@pytest.mark.parametrize("script", cases({"flattened": FLAT}, SCRIPTS | {"dispatched": DISPATCHED}))
def test_two_replicas_trade_batches_and_train_as_without_the_key(two, script):
    check_against_no_key(two, script, cp_size=1)


@pytest.mark.long
@pytest.mark.parametrize("script", cases(SCRIPTS | LAYOUTS, {}))
def test_two_replicas_of_two_ranks_trade_batches_and_train_as_without_the_key(four, script):
    check_against_no_key(four, script, cp_size=2)


@pytest.mark.long
@pytest.mark.parametrize(("pool", "size"), [("two", 2), ("four", 4)])
def test_dealt_replicas_train_as_one_process_without_us(request, pool, size):
    script = replace(FLAT, eval_examples=8)
    stock = stock_run(script)
    for seen in request.getfixturevalue(pool).run(size, run, dealt(script), 2):
        assert_same_run(seen, stock, without=("total_flos",))


def _run_with_sharded_weights(place, script, replicas):
    """accelerate keeps FSDP2 from CPU ranks, and the switch lifts that only if CP is asked for."""
    from accelerate import ParallelismConfig
    from accelerate.state import AcceleratorState
    from torch.distributed.tensor import DTensor

    extend, models = switch._extend_fsdp_to_cpus, []

    def as_if_under_cp(*arguments):
        extend(*arguments)
        plain = AcceleratorState.__init__

        def construct(*args, **kwargs):
            with mock.patch.object(ParallelismConfig, "cp_enabled", True):
                plain(*args, **kwargs)

        AcceleratorState.__init__ = construct

    script = script.with_args(fsdp=True, parallelism_config=ParallelismConfig(dp_shard_size=2))
    script = replace(script, edit=lambda _, given: models.append(given["model"]))
    with mock.patch.object(switch, "_extend_fsdp_to_cpus", as_if_under_cp):
        result = recorded_run(place, script, replicas)
    assert all(isinstance(x, DTensor) for x in models[0].model.layers.parameters())
    return result


@pytest.mark.long
def test_replicas_that_share_their_weights_are_dealt_without_cp(two):
    check_against_no_key(two, FLAT, 1, _run_with_sharded_weights)


@pytest.mark.long
@pytest.mark.parametrize(("pool", "size"), [("two", 2), ("four", 4)])
def test_a_resumed_run_ends_on_the_same_weights(request, pool, size, tmp_path):
    """Under DDP on CPU ranks, transformers 5.17 cannot load an optimizer that has a state."""
    pool, optimizer = request.getfixturevalue(pool), "adamw_torch" if size == 4 else "sgd"
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, "optim": optimizer}
    script = dealt(FLAT).with_args(output_dir=str(tmp_path), learning_rate=0.01, **saving)
    script = replace(script, model={"attention_dropout": 0.2})
    unbroken = pool.run(size, run, script, 2)[0]
    resumed = pool.run(size, run, script, 2, True, str(tmp_path / "checkpoint-2"))[0]
    assert len(resumed["gradients"]) == 3
    torch.testing.assert_close(resumed["weights"], unbroken["weights"], rtol=0, atol=0)


def _two_steps_in_bf16(place, block, device):
    import transformers
    from accelerate import ParallelismConfig

    steps, gradients = {}, stock_trainer.FirstGradients()
    with trainers.process_for(Script(block=block), True, device) as folder:
        args = transformers.TrainingArguments(
            folder,
            parallelism_config=ParallelismConfig(cp_size=2, dp_shard_size=2),
            fsdp=True,
            use_cpu=device == "cpu",
            bf16=True,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=TURNS,
            max_steps=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=stock_trainer.VOCABULARY, **stock_trainer.SIZES
        )
        trainer = recording(transformers.Trainer, steps)(
            transformers.AutoModelForCausalLM.from_config(config),
            args,
            transformers.DataCollatorWithFlattening(),
            stock_trainer.counting(8 * TURNS),
            callbacks=[gradients],
        )
        trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return steps, losses, gradients.by_name


@pytest.mark.gpu
def test_a_trainer_in_bf16_is_dealt_on_two_replicas_of_two_ranks(ranks, target):
    block = {"backend": target.backend}
    before, after = (
        ranks.run(4, _two_steps_in_bf16, x, target.device) for x in (block, block | KEY)
    )
    assert_traded([x[0] for x in after], [x[0] for x in before], cp_size=2)
    for (_, losses, gradients), (_, wanted, exact) in zip(after, before, strict=True):
        assert len(losses) == 2 and losses == pytest.approx(wanted, rel=2e-3)
        # The ranks' gradients are summed in bf16, and in another order.
        assert max((gradients[name] - x).norm() / x.norm() for name, x in exact.items()) < 0.02


def test_one_batch_in_a_step_is_said_once_to_be_too_few(capsys):
    run(None, dealt(Script(actions=("train",))))
    assert capsys.readouterr().err.count("balance_microbatches cannot help") == 1


def with_model(change, kind, given):
    given["model"] = change(given["model"])


def with_batch_norm(model):
    model.model.tower = torch.nn.BatchNorm1d(2)
    return model


def with_own_epochs(kind, given):
    return type("Mine", (kind,), {"_run_epoch": lambda self, **_: None})


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
REFUSED = {
    "compute_loss_func": Script(edit=runs.own_loss),
    "Mine overrides compute_loss": Script(edit=overriding),
    "Mine overrides _run_epoch": Script(edit=with_own_epochs),
    "Seq2SeqTrainer is not supported": Script(edit=as_seq2seq),
    "Wrapper has a forward": Script(edit=partial(with_model, own_losses.Wrapper)),
    "Subclass has a forward": Script(edit=partial(with_model, own_losses.subclassed)),
    "or a loss_function": Script(edit=partial(with_model, own_losses.with_loss_function)),
    "model.tower is a batch norm": Script(edit=partial(with_model, with_batch_norm)),
    "rope_type='dynamic'": Script(model={"rope_parameters": DYNAMIC}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_deal_might_change_is_refused_as_the_trainer_is_built(words):
    failure = failure_of(None, dealt(replace(REFUSED[words], actions=())))
    assert failure.startswith("SwitchError: cp_attention.balance_microbatches is true")
    assert words in failure and "deal_packs" in failure


def test_a_count_of_each_replica_is_refused_on_every_rank(two):
    script = dealt(FLAT.with_args(average_tokens_across_devices=False))
    for failure in two.run(2, failure_of, script, 2):
        assert "average_tokens_across_devices=False" in failure


def test_a_loss_that_is_set_after_the_trainer_was_built_is_refused():
    with trainers.process_for(dealt(FLAT), True) as folder:
        trainer = trainers.build(FLAT, folder, {})
        trainer.compute_loss_func = own_losses.by_hand
        with pytest.raises(SwitchError, match="compute_loss_func"):
            trainer.train()


def test_a_loop_of_ones_own_is_pointed_to_deal_packs():
    with pytest.raises(ConfigError, match=r"balance_microbatches.*deal_packs"):
        register({"enabled": True} | KEY)
    with trainers.process_for(dealt(FLAT), True) as folder:
        register({"enabled": True} | KEY)  # Under the switch, a trainer may still follow.
        model = trainers.build(FLAT, folder, {}).model
        with pytest.raises(SwitchError, match=r"SGD is about to train .* outside .*deal_packs"):
            torch.optim.SGD(model.parameters()).step()
