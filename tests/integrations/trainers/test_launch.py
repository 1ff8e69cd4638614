"""Stock scripts under a real torchrun and `run`, against the same scripts on their own.

With `--device cuda` the ranks use NCCL, and share one GPU.
"""

import json
import shlex

import pytest
import torch

from tests.support.launches import ROOT, on_two_ranks, side_by_side
from tests.support.snippets import snippet
from tests.support.trainers import Script, model_of

LOSS_BOUND, GRADIENT_BOUND = 0.02, 0.05  # relative, for bf16
SWAPPED = "rank 0 swapped 2 attention layers"


def worst_error(gradients, exact):
    return max(((gradients[name] - x).norm() / x.norm()).item() for name, x in exact.items())


def test_a_trainer_script_in_bf16_follows_the_one_process_run(target, tmp_path):
    (tmp_path / "cp.yaml").write_text(f"cp_attention: {{enabled: true, backend: {target.backend}}}")
    script = ROOT / "tests/support/stock_trainer.py", target.device, tmp_path, "bf16"
    switch = "-m", "te_cp_attention", "run", "--config", tmp_path / "cp.yaml"
    errors, _ = side_by_side(
        target.device, on_two_ranks(target.device, *switch, *script), [*script, "fp32"]
    )
    assert SWAPPED in errors and "cp_size=2" in errors
    ours, other, alone = (torch.load(tmp_path / f"{name}.pt") for name in (0, 1, "alone"))
    assert len(ours) == 2
    for (_, batches), (losses, gradients) in ours.items():
        (wanted, rounded), (_, exact) = alone["bf16", batches], alone["fp32", batches]
        drift = (losses / wanted - 1).abs().max().item()
        print(
            f"{batches}: loss {wanted[0]:.3f} to {wanted[-1]:.3f}, ours at most {drift:.2%} away; "
            f"first gradients {worst_error(gradients, exact):.2%} from fp32's, and one process's "
            f"{worst_error(rounded, exact):.2%}"
        )
        assert wanted[-1] < 0.9 * wanted[0]
        assert torch.equal(losses, other["bf16", batches][0])
        assert drift < LOSS_BOUND
        assert worst_error(gradients, exact) < GRADIENT_BOUND


def save_small_model(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    letters = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(words), "head_dim": 64, "initializer_range": 0.1}
    model_of(Script(model=sizes)).save_pretrained(folder)


def losses_in(folder):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [line["loss"] for line in history if "loss" in line]


@pytest.mark.long
def test_the_documented_command_follows_the_example_on_its_own(target, tmp_path):
    from transformers import AutoModelForCausalLM

    pytest.importorskip("trl")
    save_small_model(tmp_path / "small")
    options = "--model", tmp_path / "small", "--text", ROOT / "LICENSE", "--steps", 4
    options += "--tokens", 250, "--save"
    words = shlex.split(snippet("hugging-face.md", "finetune_trl.py --save").replace("\\\n", ""))
    assert words[:3] == ["torchrun", "--nproc-per-node", "2"] and words[-2] == "--save"
    errors, _ = side_by_side(
        target.device,
        on_two_ranks(target.device, *words[3:-2], *options, tmp_path / "cp"),
        [words[-3], *options, tmp_path / "alone"],
    )
    assert errors.count(SWAPPED) == 1 and "cp_size=2" in errors
    ours, wanted = losses_in(tmp_path / "cp"), losses_in(tmp_path / "alone")
    assert len(wanted) == 4
    assert ours == pytest.approx(wanted, rel=1e-5 if target.device == "cpu" else LOSS_BOUND)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "cp")
    assert saved.config._attn_implementation == "sdpa"
