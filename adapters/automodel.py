"""The parts of NeMo Automodel that its switch reaches for. Importing this does not import it."""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Conv1d, Module

PACKAGE, TESTED_RELEASE = "nemo_automodel", "0.7.0"
UNUSED_OFFSET = -1000  # It fills the offsets of a step's microbatches up to one count.
NEAT_DOCUMENTS = "_packed_seq_ids"  # In a dense batch whose rows hold several documents.


class Hook(NamedTuple):
    module: str
    name: str
    parameters: tuple[str, ...]  # those that are read or passed

    @property
    def function(self) -> Any:
        return getattr(sys.modules[self.module], self.name, None)


_CP = f"{PACKAGE}.components.distributed.context_parallel.utils"
READ_RECIPE = Hook(f"{PACKAGE}.components.config._arg_parser", "parse_args_and_load_config", ())
PARALLELIZE = Hook(
    f"{PACKAGE}._transformers.infrastructure", "apply_model_infrastructure", ("model", "mesh")
)
CHOOSE_SHARDER = Hook(
    _CP, "_resolve_cp_sharder", ("model_sharder", "is_thd", "num_chunks", "model")
)
JOIN_ROWS = Hook(_CP, "split_batch_into_thd_chunks", ("batch", "num_chunks", "padding_token_id"))
TO_TE_ARGUMENTS = Hook(
    f"{PACKAGE}.components.attention.utils", "preprocess_args_and_kwargs_for_attn", ("kwargs",)
)
HOOKS = READ_RECIPE, PARALLELIZE, CHOOSE_SHARDER, JOIN_ROWS, TO_TE_ARGUMENTS


def missing_modules() -> list[str]:
    """Judged by their files, since to import them would load all of the library."""
    root = Path(sys.modules[PACKAGE].__path__[0]).parent
    paths = {hook.module: root.joinpath(*hook.module.split(".")) for hook in HOOKS}
    return [
        x for x, path in paths.items() if not (path.with_suffix(".py").exists() or path.is_dir())
    ]


def difference(hook: Hook) -> str | None:
    if hook.function is None:
        return f"{hook.module}.{hook.name} is missing"
    lost = set(hook.parameters) - set(inspect.signature(hook.function).parameters)
    return f"{hook.module}.{hook.name} has lost {', '.join(sorted(lost))}" if lost else None


def sharder_types() -> tuple[Any, Any]:
    """What cuts a batch, and what tells the recipe where its rows lie."""
    module = sys.modules[_CP]
    return module.ContextParallelSharder, module.ShardLayout


def packs_only(module: Module) -> bool:
    """The attention of Llama, Qwen2 and Qwen3 calls TE only on a pack, and else transformers."""
    return getattr(module, "_te_thd_only", False)


def hands_down_only_masks(model: Module) -> bool:
    """The forward that a pipeline stage gets in place of a dense model's own drops all keywords."""
    inner = getattr(model, "model", model)
    return "causal_mask_mapping" in inspect.signature(inner.forward).parameters


def graphed_attention(model: Module) -> set[str]:
    graphs = getattr(getattr(model, "backend", None), "cuda_graph", None)
    return {"attn", "te_dpa"}.intersection(getattr(graphs, "modules", ()))


def cuts_by_itself(model: Module) -> bool:
    return hasattr(model, "prepare_model_inputs_for_cp")


def parts_that_assume_zigzag(model: Module) -> Iterator[str]:
    """Any other part treats each token alone, and takes its position from `position_ids`."""
    if cuts_by_itself(model):
        yield f"{type(model).__name__} cuts its batches by itself"
    if getattr(getattr(model, "mtp_config", None), "enabled", False):
        yield "the model has multi-token prediction"
    if getattr(getattr(model, "backend", None), "rope_fusion", False):
        yield "model.backend.rope_fusion takes the positions from the offsets"
    for name, module in model.named_modules():
        slot, described = name.rpartition(".")[2], f"{name} is a {type(module).__name__}"
        if isinstance(module, Conv1d) or slot in ("linear_attn", "indexer"):
            yield f"{described}, which reads other tokens"
        elif hasattr(module, "setup_cp_attention"):
            yield f"{described}, which has context parallelism of its own"
        elif slot == "self_attn" and getattr(module, "attn_module", None) is None:
            yield f"{described}, which does not attend through TransformerEngine"


def has_a_router_loss_for_each_rank(model: Module, mesh: Any) -> bool:
    """Only with expert parallelism does a router sum its counts over the CP group."""
    has_loss = any(getattr(module, "aux_loss_coeff", 0) for module in model.modules())
    return has_loss and mesh.ep_size <= 1
