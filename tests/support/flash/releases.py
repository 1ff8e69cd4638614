"""The real Python layer of flash-attn releases, fetched by pip, over a stand-in extension."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.flash.stand_in_extension import stand_in_extension
from tests.support.flash.stand_in_kernels import TRITON

VERSIONS = ("2.0.4", "2.3.0", "2.5.8", "2.6.3", "2.7.4.post1", "2.8.3")
CACHE = Path(__file__).parents[3] / ".cache" / "flash-attn"
FILES = ("__init__.py", "flash_attn_interface.py")
FUNCTIONS = ("forward", "varlen_forward", "backward", "varlen_backward")


def require(version):
    """Have the release in the cache. Without an index, fail in CI and skip elsewhere."""
    failure = None if (CACHE / version).is_dir() else _download(version)
    if failure and os.environ.get("CI", "").lower() == "true":
        pytest.fail(failure)
    if failure:
        pytest.skip(failure)


@cache
def _download(version):
    """None, or the reason for failure."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        scratch = Path(name)
        # pip unpacks a source distribution and then runs its setup.py, which is slow and in some
        # releases needs CUDA. It ends at this torch. --no-clean keeps the files, all that we need.
        (scratch / "torch.py").write_text("raise SystemExit('only the unpacked files are needed')")
        command = [sys.executable, "-m", "pip", "download", f"flash-attn=={version}", "--no-clean"]
        command += ["--no-deps", "--no-build-isolation", "--no-binary=flash-attn"]
        command += ["--retries=2", "--timeout=60", f"--dest={scratch}"]
        env = {**os.environ, "TMPDIR": name, "PYTHONPATH": name}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        interface = next(scratch.glob("*/*/flash_attn/flash_attn_interface.py"), None)
        if interface is None:
            return f"pip could not fetch flash-attn {version}: {done.stderr.strip()[-400:]}"
        package = scratch / "site" / "flash_attn"
        package.mkdir(parents=True)
        for file in FILES:
            shutil.copy(interface.with_name(file), package)
        if not (CACHE / version).is_dir():  # another test run may have been quicker
            package.parent.rename(CACHE / version)
    return None


@contextmanager
def only_installed(folder=None, modules=None):
    """Hide any flash-attn on this machine, and offer the one in `folder` or `modules` instead."""

    def take_out():
        names = [name for name in sys.modules if name.startswith(("flash_attn", "flashattn"))]
        return {name: sys.modules.pop(name) for name in names}

    hidden, path = take_out(), sys.path[:]
    absent = ["flash_attn_3", "flash_attn_interface", "flashattn_hopper", "flash_attn.cute"]
    sys.modules.update(dict.fromkeys(absent if folder else [*absent, "flash_attn"]))
    sys.modules.update(modules or {})
    if folder:
        sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        take_out()
        sys.modules.update(hidden)
        sys.path[:] = path


@contextmanager
def real_layer(version, rocm=False):
    """Import the release afresh, and yield its interface module.

    From 2.7.0 an import replaces the torch operators of the previous one, so a module must not
    outlive its block.
    """
    require(version)
    extension = stand_in_extension(version, rocm)
    modules = {"flash_attn_2_cuda": extension}
    if rocm == TRITON:
        modules = {"flash_attn.flash_attn_triton_amd": SimpleNamespace(interface_fa=extension)}
    switch = {"FLASH_ATTENTION_TRITON_AMD_ENABLE": str(rocm == TRITON).upper()}
    with only_installed(CACHE / version, modules):
        with patch.dict(os.environ, switch):
            module = importlib.import_module("flash_attn.flash_attn_interface")
        for name in FUNCTIONS:
            function = getattr(module, f"_flash_attn_{name}")
            if hasattr(function, "register_kernel"):
                function.register_kernel("cpu")(function._init_fn)
        yield module
