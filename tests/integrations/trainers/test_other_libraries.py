"""The switch never takes another library's attention out of use. That library is a stand-in."""

import importlib
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch

from te_cp_attention.integrations.transformers import SwitchError
from tests.support import trainers
from tests.support.other_library import wrapped
from tests.support.trainers import Script, failure_of

LLAMA = "transformers.models.llama.modeling_llama"
FLASH, HUB = "flash_attention_2", "kernels-community/flash-attn2"


def registered(name, is_global=False, like="sdpa", edit=wrapped):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as registry

    mapping = registry._global_mapping if is_global else registry._local_mapping
    return mock.patch.dict(mapping, {name: edit(registry[like])})


def replaced(module, name):
    owner = importlib.import_module(module)
    return mock.patch.object(owner, name, wrapped(getattr(owner, name)))


def flash_in(module):
    return replaced(f"transformers.{module}", "_flash_attention_forward")


PATCHES = {
    "sdpa": ("sdpa", partial(registered, "sdpa")),
    "sdpa, globally, as a partial": (
        "sdpa",
        partial(registered, "sdpa", True, edit=lambda plain: partial(wrapped(plain))),
    ),
    "flash": (FLASH, partial(registered, FLASH)),
    "eager": ("eager", partial(registered, "eager")),
    "a name of its own": ("ring", partial(registered, "ring", True)),
    "our name": ("te_cp", partial(registered, "te_cp")),
    "eager's function": ("eager", partial(replaced, LLAMA, "eager_attention_forward")),
    "flash's caller": (FLASH, partial(flash_in, "integrations.flash_attention")),
    "flash's source": (FLASH, partial(flash_in, "modeling_flash_attention_utils")),
    "torch's": ("sdpa", partial(replaced, "torch.nn.functional", "scaled_dot_product_attention")),
}


def loaded_with(implementation):
    """No flash-attn is needed to name it, since the swap comes before any forward."""

    def edit(kind, given):
        given["model"].config._attn_implementation = implementation

    return Script(edit=edit, actions=("train",))


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_is_refused_by_name_and_the_model_keeps_its_attention(name):
    from transformers import Trainer, TrainingArguments

    implementation, patch = PATCHES[name]
    model = trainers.model_of(Script())
    model.config._attn_implementation = implementation
    with trainers.process_for(Script(), switched=True) as folder, patch():
        args = TrainingArguments(folder, use_cpu=True, report_to="none")
        with pytest.raises(SwitchError, match=rf"{implementation}'.*other_library\.ulysses"):
            Trainer(model, args)
    assert model.config._attn_implementation == implementation


def test_a_patch_that_comes_after_the_trainer_is_refused_before_the_first_step():
    with trainers.process_for(Script(), switched=True) as folder:
        trainer = trainers.build(Script(), folder, {}, 1, 1, "cpu")
        with registered("sdpa"), pytest.raises(SwitchError, match=r"other_library\.ulysses"):
            trainer.train()
    assert trainer.state.global_step == 0


def with_a_patched_forward(place):
    layer = importlib.import_module(LLAMA).LlamaAttention
    with mock.patch.object(layer, "forward", wrapped(layer.forward)):
        return failure_of(place, Script(actions=("train",)))


def test_a_patched_forward_is_kept_on_one_process_and_refused_on_several(two):
    assert with_a_patched_forward(None) == "it ran"
    for failure in two.run(2, with_a_patched_forward):
        assert "LlamaAttention.forward is patched with other_library.ulysses" in failure


def with_wrappers_of_accelerate_and_torch(kind, given):
    from accelerate.hooks import ModelHook, add_hook_to_module

    first, second = (layer.self_attn for layer in given["model"].model.layers)
    add_hook_to_module(first, ModelHook())
    second.forward = torch.compiler.disable(second.forward)


def test_wrappers_that_only_place_or_compile_a_layer_are_no_patches(two):
    script = Script(edit=with_wrappers_of_accelerate_and_torch, actions=("train",))
    assert two.run(2, failure_of, script) == ["it ran"] * 2


def hub_kernel(library):
    return registered(HUB, True, edit=partial(wrapped, library=library))


ORDINARY = {
    "flash": (FLASH, ExitStack),
    "a patch of another implementation": ("sdpa", partial(registered, FLASH)),
    "a hub kernel behind flash's function": (HUB, partial(registered, HUB, True, FLASH, partial)),
    "a hub kernel's own function": (HUB, partial(hub_kernel, "flash_attn2_5e1f0c")),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_job_is_swapped(name):
    implementation, setting = ORDINARY[name]
    with setting():
        assert failure_of(None, loaded_with(implementation)) == "it ran"


def test_an_installed_library_under_a_hub_kernels_name_is_refused():
    with hub_kernel("trl.ring"):
        assert "trl.ring.ulysses is registered" in failure_of(None, loaded_with(HUB))


def test_deepspeeds_sequence_parallelism_is_refused():
    from accelerate import ParallelismConfig
    from transformers import Trainer

    plain = Trainer.create_accelerator_and_postprocess

    def create(trainer):  # Without DeepSpeed, accelerate would refuse the setting itself.
        plain(trainer)
        trainer.accelerator.state.parallelism_config = ParallelismConfig(sp_size=2)

    with mock.patch.object(Trainer, "create_accelerator_and_postprocess", create):
        assert "sp_size=2 puts DeepSpeed's attention" in failure_of(None, Script())
