"""A wheel, and an install from git, work outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.sweeps import long

ROOT = Path(__file__).parents[2]
PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-build-isolation", "--no-index"
USE = """
import sys, torch, te_cp_attention
from te_cp_attention.adapters import cudnn, flash_attn
assert te_cp_attention.__file__.startswith(sys.argv[1]) and cudnn.__file__.startswith(sys.argv[1])
optional = {"megatron", "transformer_engine", "flash_attn", "cudnn", "transformers"}
assert not optional & set(sys.modules)
q = torch.ones(4, 1, 2, 8)
assert te_cp_attention.DotProductAttention(2, 8)(q, q, q).eq(1).all()
"""


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in "te_cp_attention", "adapters":
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "copy"):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("route", ["wheel", long("git")])
def test_installs_and_runs_elsewhere(repository, tmp_path, route):
    source = f"git+file://{repository}"
    if route == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (source,) = tmp_path.glob("*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(source).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"te_cp_attention"}
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source)
    assert (site / "bin" / "te-cp-attention").exists()
    run(sys.executable, "-c", USE, site, cwd=site)
