"""The switch beside a stand-in for NeMo Automodel that has only its hooks."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from te_cp_attention.adapters import automodel as adapter
from te_cp_attention.config import Config
from te_cp_attention.integrations.automodel import batches, disable, enable, layers
from te_cp_attention.integrations.errors import SwitchError


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The file of each hook."""
    files = {}
    for hook in adapter.HOOKS:
        files[hook] = file = tmp_path.joinpath(*hook.module.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as source:
            source.write(f"def {hook.name}({', '.join(hook.parameters)}): ...\n")
    (tmp_path / adapter.PACKAGE / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield files
    disable()
    for name in [name for name in sys.modules if name.startswith(adapter.PACKAGE)]:
        del sys.modules[name]


def test_a_release_without_a_module_is_refused_as_it_is_imported(release):
    release[adapter.PARALLELIZE].unlink()
    enable({})
    with pytest.raises(SwitchError, match=r"_transformers\.infrastructure is missing"):
        importlib.import_module(adapter.PACKAGE)


@pytest.mark.parametrize(
    ("word", "complaint"),
    [("_resolve_cp_sharder", "_resolve_cp_sharder is missing"), ("is_thd", "has lost is_thd")],
)
def test_a_release_with_another_hook_is_refused(release, word, complaint):
    file = release[adapter.CHOOSE_SHARDER]
    file.write_text(file.read_text().replace(word, "another"))
    importlib.import_module(adapter.CHOOSE_SHARDER.module)
    with pytest.raises(SwitchError, match=complaint):
        enable({})


def test_disable_restores_a_function_that_was_imported_by_name(release):
    original = importlib.import_module(adapter.PARALLELIZE.module).apply_model_infrastructure
    user = importlib.import_module(adapter.PACKAGE)
    user.imported = original
    enable({})
    assert user.imported.__wrapped__ is original
    disable()
    assert user.imported is original


def test_a_worker_inherits_the_switch(release, tmp_path):
    """Automodel's command starts torchrun on the recipe's own file."""
    enable({})
    program = f"from {adapter.PARALLELIZE.module} import {adapter.PARALLELIZE.name} as hook\n"
    program += "assert hook.__wrapped__"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def cut_dense(batch, cp_size):
    """With a stand-in for Automodel's sharder, which returns the batch as it is."""
    layers.route_packs(model := torch.nn.Identity(), [], "zigzag")
    theirs = SimpleNamespace(shard_batch=lambda _cp, _tp, batch: (None, batch, None))
    arguments = {"model": model, "num_chunks": 1, "model_sharder": None, "is_thd": False}
    sharder = batches.choose_sharder(Config(), lambda: theirs, arguments)
    return sharder.shard_batch(SimpleNamespace(size=lambda: cp_size), None, batch)[1]


@pytest.mark.parametrize(
    ("key", "row", "complaint"),
    [
        ("_packed_seq_ids", [1, 1, 2, 0], "packing_strategy: neat"),
        ("attention_mask", [1, 1, 2, 0], "hides more than the end"),
        ("attention_mask", [False, True, True, True], "hides more than the end"),
    ],
)
def test_a_mask_that_the_cut_would_drop_is_refused(key, row, complaint):
    batch, right = {key: torch.tensor([row])}, {"attention_mask": torch.tensor([[1, 1, 0, 0]])}
    with pytest.raises(SwitchError, match=complaint):
        cut_dense(batch, cp_size=2)
    assert cut_dense(batch, cp_size=1) is batch
    assert cut_dense(right, cp_size=2) is right
