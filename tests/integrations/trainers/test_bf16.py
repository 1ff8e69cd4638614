"""Mixed precision, with NCCL ranks under `--device cuda`, against one process in bf16 and fp32."""

from dataclasses import replace

import pytest
import torch

from tests.support.trainers import VOCABULARY, Script, cases, run, stock_run

STEPS, LOSS_BOUND, GRADIENT_BOUND = 12, 0.02, 0.05  # relative
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.05}
ADAM = {"optim": "adamw_torch", "learning_rate": 2e-3, "max_steps": STEPS}


def counting(kind, given):
    """Text that can be learnt in a few steps, in documents that span several shards."""
    from datasets import Dataset

    for name, count in ("train_dataset", 160), ("eval_dataset", 7):
        lengths = [8 + 37 * number % 150 for number in range(count)]
        texts = [[2 + (n + at) % (VOCABULARY - 2) for at in range(n)] for n in lengths]
        given[name] = Dataset.from_dict({"input_ids": texts, "labels": texts})


BASE = Script(model=WIDE, args=ADAM, edit=counting)
PACKING = replace(BASE, trainer="SFTTrainer").with_args(packing=True, max_length=250)
SHORT = {"packing": PACKING.with_args(gradient_checkpointing=True)}
LONG = {
    "padded": BASE.with_args(gradient_accumulation_steps=2),
    "flattened window": replace(
        BASE, collator="flatten", family="mistral", model=WIDE | {"sliding_window": 32}
    ),
    "LoRA with a trained head": replace(PACKING, lora={"modules_to_save": ["lm_head"]}),
}


def losses_of(seen):
    logged = [line.get("loss", line.get("eval_loss")) for line in seen["logs"]]
    return torch.tensor([loss for loss in logged if loss is not None])


def worst_gradient(seen, exact):
    first, wanted = seen["gradients"][0], exact["gradients"][0]
    return max(((first[name] - x).norm() / x.norm()).item() for name, x in wanted.items())


@pytest.mark.parametrize("script", cases(SHORT, LONG))
def test_the_loss_follows_the_one_process_run(two, target, script):
    mixed = script.with_args(bf16=True)
    exact, stock = (stock_run(each, target.device) for each in (script, mixed))
    ours, other = two.run(2, run, mixed, 1, True, None, target.device)
    wanted = losses_of(stock)
    drift = (losses_of(ours) / wanted - 1).abs().max().item()
    errors = [worst_gradient(each, exact) for each in (ours, stock)]
    print(
        f"loss {wanted[0]:.3f} to {wanted[-1]:.3f}, ours at most {drift:.2%} away; first gradients "
        f"{errors[0]:.2%} from fp32's, and one process's {errors[1]:.2%}"
    )
    assert len(wanted) == STEPS + 1 and wanted[-1] < 0.9 * wanted[0]
    assert torch.equal(losses_of(ours), losses_of(other))
    assert drift < LOSS_BOUND
    assert errors[0] < GRADIENT_BOUND
