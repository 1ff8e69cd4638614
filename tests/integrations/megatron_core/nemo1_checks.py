"""NeMo 1's real `model_provider_func` and `get_specs`, on the file in configs/ through Hydra."""

import functools
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.support.megatron_core import stand_ins

stand_ins.install(
    """onnx wget nemo.core nemo.collections.common nemo.collections.nlp.data
    nemo.collections.nlp.modules nemo.collections.nlp.parts
    nemo.collections.nlp.models.language_modeling.megatron
    nemo.collections.nlp.models.language_modeling.megatron_base_model""",
    bare="""nemo.collections.nlp nemo.collections.nlp.models
    nemo.collections.nlp.models.language_modeling""",
)

import hydra  # noqa: E402
from nemo.collections.nlp.models.language_modeling import megatron_gpt_model  # noqa: E402

from tests.support.megatron_core import steps  # noqa: E402
from tests.support.megatron_core.layers import make_config  # noqa: E402
from tests.support.snippets import run_snippet  # noqa: E402

# Stands in for NeMo's file of this name, which is in its repository and not in its wheel.
BASE = "model: {encoder_seq_length: 32, position_embedding_type: rope,"
BASE += " share_embeddings_and_output_weights: false}"


def _compose(name, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "megatron_llama_config.yaml").write_text(BASE)
        shutil.copy("configs/nemo1_llama.yaml", folder)
        with hydra.initialize_config_dir(folder, version_base=None):
            return hydra.compose(name, overrides)


def _build(cfg):
    """The constructor of NeMo's model needs a GPU, so this stands in for what it works out."""
    fields = {
        key.replace("activations_checkpoint", "recompute"): value
        for key, value in cfg.model.items()
        if any(word in key for word in ("parallel", "p2p", "activations_checkpoint"))
    }
    model = SimpleNamespace(
        cfg=cfg.model,
        transformer_config=make_config(**steps.SMALL | fields),
        mcore_gpt=cfg.model.get("mcore_gpt", True),
        spec_name="",
        transformer_engine=False,
        padded_vocab_size=steps.VOCABULARY_SIZE,
    )
    build = functools.partial(megatron_gpt_model.MegatronGPTModel.model_provider_func, model)
    # get_specs builds every spec that it knows, and this one needs TE.
    with mock.patch.object(megatron_gpt_model, "get_gpt_layer_with_transformer_engine_spec"):
        return steps.chunks_of(model.transformer_config, build)


def check_the_model_takes_a_step_as_documented():
    expected = steps.step(*_build(_compose("megatron_llama_config")))
    cfg = _compose("nemo1_llama", "model.cp_attention.cp_comm_type=a2a")
    run_snippet("nemo.md", "enable(cfg)", cfg=cfg)
    chunks = _build(cfg)
    assert len(chunks) == 2 and chunks[0].config.recompute_granularity == "full"
    assert [slot.cp_comm_type for slot in steps.slots(*chunks)] == ["a2a"] * 2
    steps.assert_same_step(steps.step(*chunks), expected)
