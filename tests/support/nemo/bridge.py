"""Jobs for Megatron-Bridge's own loops, at CP=2 x pipeline=2. A job's name lists its `CHANGES`."""

import contextlib
import functools
import importlib.util
import json
import random
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import torch

from examples.megatron_on_cpu import import_megatron
from tests.support.megatron_core import releases, stand_ins
from tests.support.nemo import naive_te, on_cpu
from tests.support.nemo.runner import merged

TOKENS, WORDS, STEPS, SAVED_STEP = 256, 64, 4, 2
# The folders of `megatron.bridge.models` that are real. Stand-ins take the place of the other
# families, since some of them cannot be imported without TE, fla or diffusers.
_REAL_MODELS = "common conversion decorators gpt hf_pretrained hybrid mamba megatron_mimo"
# Bridge's loops import the first, which needs the rest.
_MODELOPT = (
    "nvidia-modelopt==0.49.0",
    "charset-normalizer==3.5.3",
    "importlib-metadata==10.2.0",
    "nvidia-ml-py==13.620.70",
    "pulp==3.3.2",
    "requests==2.34.2",
    "scipy==1.17.1",
    "urllib3==2.8.1",
    "zipp==4.1.2",
)

COMMON = {
    "model": {
        "context_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "calculate_per_token_loss": True,
        "seq_length": TOKENS,
        "vocab_size": WORDS,
        "init_method_std": 0.1,  # large enough for attention to be far from uniform
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
        "gradient_accumulation_fusion": False,
        "cross_entropy_loss_fusion": False,
    },
    "train": {"train_iters": STEPS, "global_batch_size": 4, "micro_batch_size": 1},
    "validation": {"eval_interval": STEPS, "eval_iters": 1},
    "optimizer": {"lr": 1e-3, "min_lr": 1e-4},
    "scheduler": {"lr_warmup_iters": 0},
    "dist": {"use_gloo_process_groups": False},
    "ddp": {"average_in_collective": False},
    "dataset": {"seq_length": TOKENS, "num_workers": 0},
    "logger": {"log_interval": 1, "tensorboard_dir": None, "log_timers_to_tensorboard": False},
}
ON_CPU = {
    "mixed_precision": None,
    "model": {"masked_softmax_fusion": False, "pipeline_dtype": "float32"},
    # Megatron's distributed optimizer can resume only with TE's Adam.
    "optimizer": {"bf16": False, "use_distributed_optimizer": False},
    "ddp": {"use_distributed_optimizer": False, "overlap_param_gather": False},
    "dist": {"distributed_backend": "gloo"},
    "dataset": {"pin_memory": False},
}
CHANGES = {
    "pretrain": {"dataset": {"split": "90,10,0"}},
    "finetune": {
        "dataset": {
            "enable_offline_packing": True,
            "dataset_kwargs": {"pad_to_max_length": True},
            "offline_packing_specs": {
                "packed_sequence_size": TOKENS,
                "pad_seq_to_mult": 4,
                "num_tokenizer_workers": 1,
            },
        }
    },
    "in_batch": {
        "train": {"micro_batch_size": 2, "global_batch_size": 8},
        "dataset": {
            "enable_offline_packing": False,
            "offline_packing_specs": None,
            "dataset_kwargs": None,
            "enable_in_batch_packing": True,
            "dataloader_type": "single",
        },
    },
    "interleaved": {
        "model": {
            "virtual_pipeline_model_parallel_size": 2,
            "overlap_p2p_comm": True,
            "batch_p2p_comm": False,
            "recompute_granularity": "full",
            "recompute_method": "uniform",
            "recompute_num_layers": 1,
        }
    },
    "saving": {"checkpoint": {"save_interval": SAVED_STEP}},
    "off": {"model": {"cp_attention": {"enabled": False}}},
    "zigzag": {"model": {"cp_attention": {"enabled": True}}},
    "balanced": {"model": {"cp_attention": {"layout": "balanced"}}},
}


def libraries():
    versions = {"megatron-core": "0.21.0", "megatron-bridge": "0.8.0"}
    return [
        *(releases.wheel(name, version) for name, version in versions.items()),
        releases.packages("bridge", "transformers==5.21.1", *_MODELOPT),
        releases.small_packages(),
    ]


def write_data(folder, _names):
    """Mostly short prompts and answers, and now and then one that must be spread over the ranks."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token=str(WORDS - 1))
    tokenizer.save_pretrained(folder / "tokenizer")
    draw = random.Random(0)

    def words(most):
        return " ".join(str(draw.randrange(WORDS - 1)) for _ in range(draw.randint(1, most)))

    for split, count in ("training", 150), ("validation", 40):
        pairs = (
            {"input": words(30), "output": words(20 if number % 6 else 190)}
            for number in range(count)
        )
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in pairs))


def recipe_of(name, folder, device):
    """`a-b+c` has the changes a and b, and resumes from the step that the job c saved."""
    own, _, resumed = name.partition("+")
    recipe = merged(COMMON, ON_CPU if device == "cpu" else {}, *map(CHANGES.get, own.split("-")))
    checkpoint = {"save": str(folder / name) if "saving" in own else None, "load": None}
    if resumed:
        checkpoint |= {"load": str(folder / resumed), "ckpt_step": SAVED_STEP}
    elif own.startswith("finetune"):
        checkpoint["pretrained_checkpoint"] = str(folder / "pretrain-balanced-saving")
    files = {"dataset_root" if own.startswith("finetune") else "path_to_cache": str(folder)}
    tokenizer = {"tokenizer_model": str(folder / "tokenizer")}
    return merged(recipe, {"checkpoint": checkpoint, "dataset": files, "tokenizer": tokenizer})


def result_of(recipe):
    return json.loads(recipe.with_suffix(".json").read_text())


@contextlib.contextmanager
def command_for(name, recipe, device):
    """Megatron's local attention has no CP, so without the switch a CPU needs the stand-in."""
    from megatron.core import utils
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    def become_the_stand_in(module, **arguments):
        module.__class__ = naive_te.CoreAttention
        module.__init__(**arguments)

    with contextlib.ExitStack() as patches:
        if device == "cpu" and "off" in name.partition("+")[0].split("-"):
            patches.enter_context(mock.patch.object(utils, "tex", naive_te))
            patches.enter_context(
                mock.patch.object(DotProductAttention, "__init__", become_the_stand_in)
            )
        yield ["-m", f"{__package__}.bridge_script", name.partition("-")[0], str(recipe)]


@functools.cache
def prepare(device):
    import_megatron(device)
    (root,) = importlib.util.find_spec("megatron.bridge").submodule_search_locations
    families = {path.name for path in Path(root, "models").glob("[a-z]*") if path.is_dir()}
    others = [f"models.{name}" for name in families - set(_REAL_MODELS.split())] + ["diffusion"]
    if device == "cpu":  # These two import TE.
        others += ["peft.lora_layers", "models.gpt_full_te_layer_autocast_spec"]
    stand_ins.install(
        " ".join(f"megatron.bridge.{name}" for name in others), bare="megatron.bridge.recipes"
    )
    if device == "cpu":
        stand_ins.install("torch.utils.tensorboard")
        _load_data_helpers()
    from megatron.bridge.training import initialize, setup

    importlib.import_module(f"{__package__}.bridge_script")
    setup.set_jit_fusion_options = lambda *_: None  # It only warms up compiled functions.
    initialize.compile_helpers = lambda: None  # The wheel has them compiled, and no Makefile.
    if device == "cpu":
        on_cpu.install()
        setup.initialize_megatron = functools.partial(setup.initialize_megatron, allow_no_cuda=True)
        torch.cuda.device_count = lambda: 1
        plain = torch.Tensor.type  # Megatron's optimizer asserts the names of CUDA's types.
        torch.Tensor.type = lambda x, *args, **kwargs: (
            plain(x, *args, **kwargs) if args or kwargs else plain(x).replace(".", ".cuda.")
        )


def _load_data_helpers():
    """The wheel has Megatron's index builder for one Python only, so it is compiled here."""
    from megatron.core import datasets

    source = Path(datasets.__file__).with_name("helpers.cpp")

    def build(scratch):
        (scratch / "ready").mkdir()
        headers = sysconfig.get_path("include"), Path(torch.__file__).with_name("include")
        command = ["c++", "-shared", "-fPIC", "-std=c++17", *(f"-I{x}" for x in headers), source]
        subprocess.run([*command, "-o", scratch / "ready" / "helpers_cpp.so"], check=True)

    built = releases.cached(f"megatron-helpers-{sys.implementation.cache_tag}", build)
    datasets.__path__.insert(0, str(built))
