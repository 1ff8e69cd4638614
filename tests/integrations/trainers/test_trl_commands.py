"""`trl sft` and `trl dpo` through `run`, with the block in their recipe."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from te_cp_attention.config import Config, ConfigError
from te_cp_attention.integrations.transformers.trainers.recipes import take_block_from_recipes
from tests.support.launches import ROOT, side_by_side
from tests.support.preferences import pairs
from tests.support.trainers import Script, model_of, tokenizer

TRL = Path(sys.executable).with_name("trl")
OF_THE_LAUNCH = "nproc_per_node", "fsdp", "env", "cp_attention"


def test_the_block_leaves_a_recipe_unless_run_was_given_another():
    from trl import TrlParser

    recipe = {"cp_attention": {"backend": "sdpa"}, "nproc_per_node": 2}
    with ExitStack() as undo:
        take_block_from_recipes(Config(backend="sdpa"), undo)
        assert TrlParser().set_defaults_with_config(**recipe) == ["--nproc_per_node", "2"]
        with pytest.raises(ConfigError, match="run was given"):
            TrlParser().set_defaults_with_config(cp_attention={"backend": "flash"})
    assert "--cp_attention" in TrlParser().set_defaults_with_config(**recipe)


def recipe_in(folder, command):
    """The documented one, on a tiny model and a file of pairs."""
    model_of(Script()).save_pretrained(folder / "model")
    tokenizer().save_pretrained(folder / "model")
    examples = pairs(8, seed=0)
    recipe = yaml.safe_load((ROOT / "configs/trl_dpo.yaml").read_text())
    if command == "sft":
        examples = [{"text": x["prompt"] + x["chosen"]} for x in examples]
        del recipe["cp_attention"]["share_prefixes"]
    (folder / "data").mkdir()
    (folder / "data/train.jsonl").write_text("\n".join(map(json.dumps, examples)))
    recipe |= {"model_name_or_path": str(folder / "model"), "dataset_name": str(folder / "data")}
    recipe |= {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1}
    return recipe | {"max_steps": 3, "save_steps": 3, "logging_steps": 1}


def logs_in(folder):
    history = json.loads((folder / "checkpoint-3/trainer_state.json").read_text())["log_history"]
    return [line[name] for line in history for name in ("loss", "grad_norm")]


@pytest.mark.long
@pytest.mark.parametrize("command", ["dpo", "sft"])
def test_the_command_trains_as_it_does_on_one_process(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    recipe = recipe_in(tmp_path, command)
    alone = {name: x for name, x in recipe.items() if name not in OF_THE_LAUNCH}
    recipe |= {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    for name, each in ("cp", recipe), ("alone", alone):
        text = yaml.safe_dump(each | {"output_dir": str(tmp_path / name)})
        (tmp_path / f"{name}.yaml").write_text(text)
    config = "--config", tmp_path / "cp.yaml"
    errors, _ = side_by_side(
        "cpu",
        ["-m", "te_cp_attention", "run", *config, TRL, command, *config],
        ["-m", f"trl.scripts.{command}", "--config", tmp_path / "alone.yaml"],
    )
    assert "rank 0 swapped 2 attention layers" in errors and "cp_size=2" in errors
    assert len(wanted := logs_in(tmp_path / "alone")) == 6
    assert logs_in(tmp_path / "cp") == pytest.approx(wanted, rel=1e-4)
