"""Other projects' real packages, unpacked under `.cache/` on first use and never installed."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

# The light needs of Bridge, NeMo and NeMo-Run. `stand_ins.py` covers the heavy ones.
SMALL_PACKAGES = (
    "absl-py==2.5.1",
    "antlr4-python3-runtime==4.9.3",
    "catalogue==2.0.10",
    "click==8.5.1",
    "cloudpickle==3.1.3",
    "fiddle==0.3.1",
    "hydra-core==1.3.8",
    "lightning==2.4.0",
    "lightning-utilities==0.15.3",
    "omegaconf==2.3.1",
    "rich==15.0.0",
    "torchmetrics==1.9.0",
    "tqdm==4.70.2",
    "typer==0.29.5",
    "wrapt==2.5.2",
)


def environment(*folders):
    """Variables under which a subprocess imports this checkout and `folders`, on the CPU."""
    path = [ROOT, *folders, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",  # these runs are too short to repay compiling
    }


def wheel(name, version):
    """The wheel may be built for another Python, but what the tests use of it is pure Python."""

    def unpack(scratch):
        python = "3.10" if (name, version) == ("megatron-core", "0.12.3") else "3.12"
        options = ["--only-binary=:all:", f"--python-version={python}", f"--dest={scratch}"]
        options += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (24, 28)]
        _pip("download", f"{name}=={version}", *options)
        with zipfile.ZipFile(next(scratch.glob("*.whl"))) as archive:
            archive.extractall(scratch / "ready")

    return cached(f"{name}-{version}", unpack)


def packages(purpose, *requirements):
    """Without their dependencies, in one folder."""

    def install(scratch):
        _pip("install", *requirements, "--no-compile", f"--target={scratch / 'ready'}")

    return cached(f"{purpose}-packages-{sys.implementation.cache_tag}", install)


def small_packages():
    return packages("small", *SMALL_PACKAGES)


def cached(name, fill):
    folder = ROOT / ".cache" / name
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fill(Path(scratch))
            if not folder.exists():  # another test process may have been quicker
                Path(scratch, "ready").rename(folder)
    return folder


def _pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--retries=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if done.returncode:
        offline = "connection broken" in done.stderr
        stop = pytest.skip if offline and not os.environ.get("CI") else pytest.fail
        stop(f"cannot download {arguments[1]}: {done.stderr[-500:]}")
