import importlib.metadata
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NEWEST = "0.21.0"


@pytest.fixture(scope="session", params=["installed", NEWEST])
def megatron_environment(request):
    """Environment variables under which a subprocess imports that release of megatron-core."""
    if request.config.getoption("--device", "cpu") != "cpu":
        pytest.skip("these checks run Megatron on the CPU; test_demo.py covers the GPU")
    if request.param == "installed":
        return dict(os.environ)
    if importlib.metadata.version("megatron-core") == NEWEST:
        pytest.skip(f"megatron-core {NEWEST} is the installed release")
    path = [str(unpacked_release(NEWEST)), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def unpacked_release(version):
    """The wheel is built for Python 3.12, but what these tests use of it is pure Python."""
    folder = ROOT / ".cache" / f"megatron-core-{version}"
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        command = [sys.executable, "-m", "pip", "download", f"megatron-core=={version}"]
        command += ["--no-deps", "--only-binary=:all:", "--python-version=3.12", "--retries=1"]
        command += ["--platform=manylinux_2_28_x86_64", f"--dest={scratch}"]
        download = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if download.returncode:
            offline = "connection broken" in download.stderr
            stop = pytest.skip if offline and not os.environ.get("CI") else pytest.fail
            stop(f"cannot download megatron-core {version}: {download.stderr[-500:]}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(f"{scratch}/unpacked")
        Path(scratch, "unpacked").rename(folder)
    return folder
