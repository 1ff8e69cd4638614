"""Let `backend="flash"` run on the CPU, over one chosen release and the stand-in kernels."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from te_cp_attention.adapters import flash_attn
from te_cp_attention.backends import flash
from te_cp_attention.backends.hardware import Hardware
from te_cp_attention.runtime import plans
from tests.support.cases import forget_kernels
from tests.support.flash.releases import only_installed, real_layer
from tests.support.flash.stand_in_modules import stand_in_module, version_of

SM90 = Hardware("cuda", (9, 0))
MODULE_NAMES = {
    2: "flash_attn.flash_attn_interface",
    3: "flash_attn_interface",
    4: "flash_attn.cute.interface",
}


@contextmanager
def pretend_gpu(kind, build, hardware=SM90):
    """The CPU passes for `hardware`, where only `build` is installed, "real" or "generated"."""
    with ExitStack() as stack:
        if kind == "real":
            stack.enter_context(real_layer(build.revision, build.rocm))
        else:
            module = stand_in_module(build.generation, build.revision, build.rocm)
            module.__version__ = version_of(build.generation, build.revision)
            stack.enter_context(only_installed(modules={MODULE_NAMES[build.generation]: module}))
        with patch("torch.version.hip", "6.0" if build.rocm else None):
            found = flash_attn.installed()
        for kernel in (flash.FLASH_2, flash.FLASH_3, flash.FLASH_4):
            stack.enter_context(patch.dict(vars(kernel), loaded=found[kernel.generation]))
        stack.enter_context(patch.object(plans, "hardware_of", lambda device: hardware))
        stack.callback(forget_kernels)
        forget_kernels()
        yield
