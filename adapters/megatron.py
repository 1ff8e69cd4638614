"""Which of Megatron's recurrent layers, or mixers, and sparse layers can be served, and why not.

Importing this does not import Megatron.
"""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from . import fla

RELEASE = "0.21"
DELTA_RULES, MAMBA = "megatron.core.ssm.gated_delta_net", "megatron.core.ssm.mamba_mixer"
SPARSE = "megatron.core.transformer.experimental_attention_variant.dsa"
HYBRID_MODEL = "models.hybrid.hybrid_model"  # below megatron.core
# Megatron's classes by their module, and the module beside this one that has a subclass of each.
SERVED = {DELTA_RULES: ("GatedDeltaNet", "KimiDeltaAttention"), MAMBA: ("MambaMixer",)}
_SUBCLASSES = {
    DELTA_RULES: "megatron_delta_rules",
    MAMBA: "megatron_mamba",
    SPARSE: "megatron_sparse",
}
HYBRIDS = "MambaModel", "HybridModel", "MambaStack", "HybridStack", "MambaLayer"
# Every mixer of any release derives from one of these.
_BASES = {"_GDNBase", "GatedDeltaNet", "MambaMixer", "GatedDeltaProductMixer"}
# And every sparse attention from one of these.
_SPARSE_BASES = "DSAttention", "DSGQACoreAttention", "CompressedSparseAttention"

# Fields of a config, with the only value under which `convolve` and `recur` do what they ask.
_OF_ALL = {
    "linear_cp_layout": "zigzag",
    "attention_cp_layout": "zigzag",
    "deterministic_mode": False,
    "batch_invariant_mode": False,
}
_OF_DELTA_RULES = {"gdn_pre_gated_delta_rule_fusion": False}
_REQUIRED: dict[str, dict[str, Any]] = {
    "GatedDeltaNet": _OF_ALL | _OF_DELTA_RULES | {"gdn_kernel_backend": "fla"},
    "KimiDeltaAttention": _OF_ALL | _OF_DELTA_RULES,
    "MambaMixer": _OF_ALL
    | {"mamba_kernel_backend": "triton", "mamba_training_ssm_states_dtype": None},
}
# The same for `select_keys` and `attend_selected`, with all the values that will do.
_OF_SPARSE = {
    "attention_cp_layout": ("zigzag",),
    "batch_invariant_mode": (False,),
    "dsa_kernel_backend": ("none", "cudnn"),
}
_KERNELS_IN_FLA_0_6 = {
    "causal_conv1d": "modules.causal_conv1d",
    "l2norm": "modules.norm.l2norm",
    "rms_norm_gated": "modules.norm.fused_norm_gate",
    "chunk_gated_delta_rule": "ops.gated_delta_rule",
    "chunk_kda": "ops.kda",
}


class Operations(NamedTuple):
    """`convolve` and `recur`, bound to the partition of one batch."""

    convolve: Callable[..., Tensor]
    recur: Callable[..., Tensor]


class SparseOperations(NamedTuple):
    """The functions of sparse attention, bound to the partition of one batch."""

    select_keys: Callable[..., Any]
    attend_selected: Callable[..., Tensor]
    indexer_loss: Callable[..., Tensor]
    groups_of: Callable[[int], Any]  # from the size of a pool to this rank's `Groups`
    group: Any  # None without CP
    real_rows: float  # of one sequence, on the mean rank


class Served:
    """What the subclasses share. Whoever builds one supplies `operations_for`."""

    # It takes the layer, its CP group, the `PackedSeqParams` and the rows of this CP rank.
    operations_for: Callable[[Any, Any, Any, int], Operations | SparseOperations]
    has_checked_batches = False  # True in a model that refuses batches of another layout
    config: Any

    def operations(self, hidden_states: Tensor, params: Any, groups: Any) -> Any:
        """Under sequence parallelism, the input projection gathers the rows of all TP ranks."""
        rows = len(hidden_states) * (groups.tp.size() if self.config.sequence_parallel else 1)
        return self.operations_for(self, groups.cp, params, rows)

    def refuse_inference(self, *contexts: Any) -> None:
        if any(context is not None for context in contexts):
            raise NotImplementedError(
                f"{type(self).__name__} got an inference context, but under context parallelism "
                "it keeps no state between calls. Generate with context_parallel_size=1."
            )


def is_known_release() -> bool:
    from megatron.core import package_info

    return f"{package_info.MAJOR}.{package_info.MINOR}" == RELEASE


def derives_from(module: Module, *names: str) -> bool:
    """Whether one of Megatron's classes of these names is among its own."""
    kinds = type(module).__mro__
    return any(x.__name__ in names and x.__module__.startswith("megatron.") for x in kinds)


def is_mixer(module: Module) -> bool:
    return derives_from(module, *_BASES)


def is_sparse(module: Module) -> bool:
    return derives_from(module, *_SPARSE_BASES)


def methods_of(stock: type) -> dict[str, Any]:
    """Those in which a mixer differs from any other module."""
    kinds = [kind for kind in stock.__mro__ if kind.__module__.startswith("megatron.core.ssm.")]
    names = {name for kind in kinds for name, x in vars(kind).items() if callable(x)}
    return {name: getattr(stock, name) for name in sorted(names - {"__init__"})}


def subclass_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f".{_SUBCLASSES[module]}", __package__), name)


def why_not_served(name: str, config: Any, submodules: Any) -> str | None:
    """For one of the classes in `SERVED`, as it is about to be built."""
    for field, required in _REQUIRED[name].items():
        if (value := getattr(config, field)) != required:
            return f"it has {field}={value!r}, where convolve and recur need {required!r}"
    # Plain torch would stand in for fla, and be far slower than the layer that it replaces.
    has_kernels = name != "MambaMixer" and torch.cuda.is_available() and find_spec("fla")
    if has_kernels and (why := fla.why_unavailable()):
        return why
    if getattr(submodules, "split_conv1d_scan", None) is not None:
        return "its spec names a split_conv1d_scan of its own"
    return _why_captured(config, "mamba" if name == "MambaMixer" else "attn")


def why_not_sparse(owner: Module, layer: Any) -> str | None:
    """For a sparse attention that has just been built for `owner`."""
    if derives_from(layer, "CompressedSparseAttention"):
        return "dsv4_hybrid keeps Megatron's own attention"
    if derives_from(layer, "DSGQACoreAttention"):
        return "DSA over GQA keeps Megatron's own attention"
    if not is_known_release():
        return f"only the DSAttention of megatron-core {RELEASE} is served"
    if type(layer).__module__ != SPARSE:
        return "a subclass of DSAttention may compute something else"
    if not derives_from(owner, "AbsorbedMLASelfAttention"):
        return f"{type(owner).__name__} is no AbsorbedMLASelfAttention, and expands the latents"
    for field, allowed in _OF_SPARSE.items():
        if (value := getattr(layer.config, field)) not in allowed:
            wanted = " or ".join(map(repr, allowed))
            return f"it has {field}={value!r}, where attend_selected needs {wanted}"
    return _why_captured(layer.config, "attn")


def _why_captured(config: Any, scope: str) -> str | None:
    scopes = {each.name for each in config.cuda_graph_modules or ()}
    if config.cuda_graph_impl != "none" and (not scopes or scope in scopes):
        return f"cuda_graph_impl={config.cuda_graph_impl!r} would capture it in a CUDA graph"
    return None


def serves_variant(name: str) -> bool:
    """For a value of `experimental_attention_variant`."""
    return name in ("gdn", "dsa") and is_known_release()


def layouts_in(module: Module) -> set[str]:
    """Those between which a `HybridStack` converts its rows. Any other module has none."""
    if not (derives_from(module, "HybridStack") and is_known_release()):
        return set()
    stack: Any = module
    return {stack.boundary_layout, *stack.layer_cp_layouts}


def has_custom_layers(module: Module) -> bool:
    return vars(module).get("_has_custom_layers", False)


def head_checks() -> list[tuple[type, str]]:
    """The methods in which a config demands that TP x CP divide its recurrent heads."""
    from megatron.core.ssm.kda_layer_config import KDALayerConfig
    from megatron.core.transformer import TransformerConfig

    return [(TransformerConfig, "__post_init__"), (KDALayerConfig, "validate_kda")]


def without_head_limit(check: Callable[[Any], None], config: Any) -> None:
    """Run one of the `head_checks` on CP times as many heads, so that only TP has to divide them.

    A mixer that is then left to Megatron checks the CP size again as it is built.
    """
    names, size = ("linear_num_key_heads", "linear_num_value_heads"), config.context_parallel_size
    counts = {name: getattr(config, name) for name in names}
    # Otherwise the check is due to fail, and its message should show the true counts.
    keys, values = counts.values()
    if keys and values and not keys % config.tensor_model_parallel_size and not values % keys:
        vars(config).update({name: n * size for name, n in counts.items()})
    try:
        check(config)
    finally:
        vars(config).update(counts)


def find_moved_kernels() -> None:
    """Megatron looks for fla's modules where 0.5 had them, and so takes 0.6 for absent."""
    package = importlib.import_module(DELTA_RULES)
    if package.HAVE_FLA:
        return
    try:
        found = {
            name: getattr(importlib.import_module(f"fla.{module}"), name)
            for name, module in _KERNELS_IN_FLA_0_6.items()
        }
    except ImportError:
        return
    found |= {"HAVE_FLA": True, "HAVE_FLA_KDA": True}
    vars(package.kda)["rms_norm_gated"] = None  # Its failed import left this name undefined.
    for owner in package, package.common, package.gdn, package.gdn2, package.kda:
        vars(owner).update({name: x for name, x in found.items() if name in vars(owner)})
