"""Jobs for NeMo Automodel's own command and recipe, at CP=2. A job's name lists its `CHANGES`."""

import contextlib
import functools
import importlib
import json

import torch
from torch.overrides import TorchFunctionMode

from tests.support.megatron_core import releases
from tests.support.nemo import naive_te, on_cpu
from tests.support.nemo.runner import merged

TOKENS, WORDS, STEPS, SAVED_STEP = 256, 64, 4, 2
_DATASETS = "nemo_automodel.components.datasets"

_SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,  # large enough for attention to be far from uniform
    "tie_word_embeddings": False,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
_WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "router_aux_loss_coef": 0.1}
_GROUPED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS = {
    "llama": {},
    "qwen2": _WINDOW | {"use_sliding_window": True},
    "qwen3": _WINDOW | {"use_sliding_window": True},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "gpt_oss": _WINDOW | _EXPERTS | {"num_local_experts": 4},
    "glm4_moe": _GROUPED,
    "deepseek_v3": _GROUPED | _LATENT,
    "qwen3_next": _EXPERTS
    | {"num_experts": 4, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}


def _documents(count, seed):
    """Most are short, and a few must be spread over the ranks."""
    return {
        "_target_": f"{_DATASETS}.llm.mock.build_unpacked_dataset",
        **{"num_sentences": count, "seed": seed, "vocab_size": WORDS, "tokenizer": None},
        **{"mean_len": 10, "std_len": 70, "max_sentence_len": 200},
    }


def _loaders(collater):
    loader = {"collate_fn": f"{_DATASETS}.utils.{collater}", "num_workers": 0, "drop_last": True}
    return dict.fromkeys(("dataloader", "validation_dataloader"), loader)


COMMON = {
    "recipe": "TrainFinetuneRecipeForNextTokenPrediction",
    "model": {
        "_target_": "nemo_automodel.NeMoAutoModelForCausalLM.from_pretrained",
        "use_liger_kernel": False,
        "backend": {
            "_target_": "nemo_automodel.components.models.common.BackendConfig",
            **{"attn": "te", "linear": "torch", "experts": "torch", "dispatcher": "torch"},
        },
    },
    "distributed": {"strategy": "fsdp2", "cp_size": 2},
    "step_scheduler": {
        **{"global_batch_size": 4, "local_batch_size": 2, "max_steps": STEPS},
        "val_every_steps": STEPS,
    },
    "packed_sequence": {"packed_sequence_size": TOKENS},
    "dataset": _documents(120, 0),
    "validation_dataset": _documents(24, 1),
    **_loaders("packed_sequence_thd_collater"),
    "loss_fn": {"_target_": "nemo_automodel.components.loss.masked_ce.MaskedCrossEntropy"},
    "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9},
    "checkpoint": {"model_save_format": "safetensors", "save_consolidated": False},
}
ON_CPU = {
    "dist_env": {"backend": "gloo"},
    "model": {"torch_dtype": "float32"},
    "distributed": {"mp_policy": {"param_dtype": "float32", "reduce_dtype": "float32"}},
}
CHANGES = {
    "experts": {"distributed": {"ep_size": 2}},
    "pipeline": {
        "distributed": {"pp_size": 2, "pipeline": {"pp_schedule": "1f1b", "pp_microbatch_size": 1}}
    },
    "tensors": {"distributed": {"tp_size": 2}},
    "recompute": {"distributed": {"activation_checkpointing": True}},
    "no_cp": {"distributed": {"cp_size": 1}, "step_scheduler": {"local_batch_size": 1}},
    "dense": {
        "packed_sequence": {"packed_sequence_size": 0},
        "validation_dataset": _documents(8, 1),
        **_loaders("default_collater"),
    },
    "saving": {"step_scheduler": {"ckpt_every_steps": SAVED_STEP}},
    "sdpa": {"model": {"backend": {"attn": "sdpa"}}},
    "dealing": {"cp_attention": {"balance_microbatches": True}},
    "overridden": {},
    "off": {"cp_attention": {"enabled": False}},
    "zigzag": {"cp_attention": {"enabled": True}},
    "balanced": {"cp_attention": {"layout": "balanced"}},
    "contiguous": {"cp_attention": {"layout": "contiguous", "cp_comm_type": ["a2a", "p2p"]}},
}


def libraries():
    needs = "transformers==5.18.0", "torchao==0.18.0", "torchdata==0.11.0"
    return [releases.wheel("nemo-automodel", "0.7.0"), releases.packages("automodel", *needs)]


def write_data(folder, names):
    from transformers import AutoConfig, AutoModelForCausalLM

    for kind in {name.partition("-")[0] for name in names}:
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, **_SMALL | MODELS[kind])
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / kind)


def recipe_of(name, folder, device):
    """`m-a+c` has the model m and the change a, and resumes from the step that the job c saved."""
    own, _, resumed = name.partition("+")
    kind, *changes = own.split("-")
    recipe = merged(COMMON, ON_CPU if device == "cpu" else {}, *map(CHANGES.get, changes))
    checkpoint = {"enabled": bool(resumed) or "saving" in own, "checkpoint_dir": str(folder / name)}
    if resumed:
        checkpoint["restore_from"] = str(folder / resumed / f"epoch_0_step_{SAVED_STEP - 1}")
    model = {"pretrained_model_name_or_path": str(folder / kind)}
    return merged(recipe, {"model": model, "checkpoint": checkpoint})


def result_of(recipe):
    def logged(name):
        return map(json.loads, (recipe.with_suffix("") / name).read_text().splitlines())

    found = {}
    for line in logged("training.jsonl"):
        found[f"loss {line['step'] + 1}"] = line["loss"]
        found[f"gradient norm {line['step'] + 1}"] = line["grad_norm"]
    return found | {"loss in validation": [*logged("validation.jsonl")][-1]["val_loss"]}


@contextlib.contextmanager
def command_for(name, recipe, device):
    with _CudaIsCpu() if device == "cpu" else contextlib.nullcontext():
        overrides = ["--cp_attention.enabled", "false"] if "overridden" in name else []
        yield ["-m", "nemo_automodel.cli.app", str(recipe), *overrides]


class _CudaIsCpu(TorchFunctionMode):
    """Automodel names its device in many places."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device and str(args[0]).startswith("cuda"):
            return function("cpu")
        if function is torch.Tensor.to and args[1:2] == (0,):
            args = args[0], "cpu", *args[2:]
        if kwargs and str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs = kwargs | {"device": "cpu"}
        return function(*args, **kwargs or {})


@functools.cache
def prepare(device):
    importlib.import_module("nemo_automodel.recipes.llm.train_ft")
    if device == "cpu":  # Afterwards, so that only the attention asks for TE.
        on_cpu.install()
        naive_te.install()
        torch.cuda.current_device = lambda: 0
