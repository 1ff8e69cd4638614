"""A Megatron-Bridge script that knows nothing of this package: a small Llama in Bridge's own loops.

    bridge_script.py pretrain|finetune RECIPE.yaml

Beside the recipe, it writes each step's loss and gradient norm, and the validation loss.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetConfig
from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.bridge.models import gpt_provider
from megatron.bridge.recipes import common
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides


class Record(Callback):
    def __init__(self):
        self.found = {}

    def on_train_step_end(self, context):
        if context.loss_dict:
            step = context.state.train_state.step + 1
            self.found[f"loss {step}"] = float(context.loss_dict["lm loss"])
            self.found[f"gradient norm {step}"] = float(context.grad_norm)

    def on_eval_end(self, context):
        if context.total_loss_dict:
            self.found["loss in validation"] = float(context.total_loss_dict["lm loss"])


def llama():
    model = gpt_provider.GPTModelProvider(
        num_layers=4,
        hidden_size=128,
        ffn_hidden_size=128,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=False,
    )
    if not torch.cuda.is_available():
        model.transformer_layer_spec = gpt_provider.local_layer_spec
    return model


def main(loop, recipe):
    config = common._pretrain_common() if loop == "pretrain" else common._sft_common()
    config.model = llama()
    if loop == "finetune":
        config.dataset = GPTSFTDatasetConfig(
            seq_length=1, offline_packing_specs=PackedSequenceSpecs(), do_test=False
        )
    config = process_config_with_overrides(config, recipe)
    record = Record()
    {"pretrain": pretrain, "finetune": finetune}[loop](config, forward_step, callbacks=[record])
    if dist.get_rank() == dist.get_world_size() - 1:
        Path(recipe).with_suffix(".json").write_text(json.dumps(record.found))


if __name__ == "__main__":
    main(*sys.argv[1:])
