"""Write docs/support.md: python -m tests.support.support_page

Each entry comes from a real call of the module, stopped once it has passed every check.
"""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from te_cp_attention import DotProductAttention
from te_cp_attention.adapters import cudnn
from te_cp_attention.backends import flash, selection
from te_cp_attention.backends.hardware import Hardware
from te_cp_attention.backends.protocol import Request
from te_cp_attention.choices import CP_COMM_TYPES, QKV_FORMATS
from te_cp_attention.runtime import passes, plans
from tests.support.cases import forget_kernels
from tests.support.flash.stand_in_modules import stand_in_adapter

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
H100 = Hardware("cuda", (9, 0), (2, 11))
CP_SIZE, TOKENS, HEADS = 4, 4096, 8
FLASH_VERSION = "2.8.3"
INSTALLS = {"torch alone": (), "+ cuDNN frontend": ("cudnn",), "+ flash-attn": ("cudnn", "flash")}

# Constructor arguments, and in capitals what `planned` arranges itself.
FEATURES = {
    "Causal": {},
    "No mask": {"attn_mask_type": "no_mask"},
    "Padding": {"PADDED": True},
    "Bottom-right causal, more keys": {"attn_mask_type": "causal_bottom_right", "KEYS": 2},
    "Cross attention": {"attn_mask_type": "no_mask", "attention_type": "cross", "KEYS": 2},
    "Sliding window": {"window_size": (511, 0)},
    "Two-sided window": {"attn_mask_type": "no_mask", "window_size": (256, 256)},
    "Arbitrary mask": {"attn_mask_type": "arbitrary"},
    "Post-scale bias": {"BIAS": "post_scale_bias"},
    "Pre-scale bias": {"BIAS": "pre_scale_bias"},
    "ALiBi": {"BIAS": "alibi"},
    "Softcap": {"softcap": 50.0},
    "Sinks, off-by-one": {"softmax_type": "off-by-one"},
    "Sinks, learnable": {"softmax_type": "learnable"},
    "`return_max_logit`": {"return_max_logit": True},
    "Dropout": {"attention_dropout": 0.1},
    "Deterministic": {"deterministic": True},
    "`checkpoint_core_attention`": {"RECOMPUTE": True},
    "Contiguous token layout": {"LAYOUT": "no_load_balance"},
    "Balanced token layout": {"LAYOUT": "balanced"},
    "One K/V head": {"num_gqa_groups": 1},
    "gpt-oss: window, sinks, size 64": {
        "kv_channels": (64, 64),
        "window_size": (127, 0),
        "softmax_type": "learnable",
    },
    "DeepSeek: sizes 192/128": {"kv_channels": (192, 128), "num_gqa_groups": HEADS},
    "Gemma: window, size 256": {"kv_channels": (256, 256), "window_size": (511, 0)},
    "Head size 21": {"kv_channels": (21, 21)},
    "Head size 512": {"kv_channels": (512, 512)},
    "fp32": {"DTYPE": torch.float32},
}


class Planned(Exception):
    """Carries the context that would have run."""


class Group:
    """As much of a process group as planning asks for."""

    def __init__(self, size):
        self.size, self.rank = lambda: size, lambda: size - 1


def _stop(context, _):
    raise Planned(context)


def _call(feature, layout, size):
    options = {"kv_channels": (128, 128), "num_gqa_groups": 4, "attn_mask_type": "causal"}
    options |= {name: value for name, value in feature.items() if name.islower()}
    bias, dtype = feature.get("BIAS", "no_bias"), feature.get("DTYPE", torch.bfloat16)
    lengths = {"q": TOKENS, "kv": TOKENS * feature.get("KEYS", 1)}
    arguments = {"core_attention_bias_type": bias}
    arguments["checkpoint_core_attention"] = "RECOMPUTE" in feature
    pairs = 1, 1, TOKENS // size, lengths["kv"]
    if bias.endswith("scale_bias"):
        arguments["core_attention_bias"] = (
            torch.zeros(1, dtype=dtype).requires_grad_().expand(pairs)
        )
    if options["attn_mask_type"] == "arbitrary":
        arguments["attention_mask"] = torch.zeros(1, dtype=torch.bool).expand(pairs)
    if layout == "thd" or "PADDED" in feature:
        if (mask := options["attn_mask_type"]) != "arbitrary":
            options["attn_mask_type"] = f"padding_{mask}".removesuffix("_no_mask")
        for side, tokens in lengths.items():
            offsets = torch.tensor([0, tokens // 4, tokens] if layout == "thd" else [0, tokens])
            arguments[f"cu_seqlens_{side}_padded"] = offsets
            arguments[f"cu_seqlens_{side}"] = offsets - 3 * ("PADDED" in feature) * offsets.sign()

    def tensor(side, *width):
        tokens = lengths[side] // size
        rows = {"sbhd": (tokens, 1), "bshd": (1, tokens), "thd": (tokens,)}[layout]
        return torch.empty(*rows, *width, dtype=dtype, requires_grad=True)

    (qk_size, v_size), groups = options["kv_channels"], options["num_gqa_groups"]
    qkv = tensor("q", HEADS, qk_size), tensor("kv", groups, qk_size), tensor("kv", groups, v_size)
    return options, qkv, arguments


def planned(feature, layout, comm_type):
    """What the call asks of kernels, or the error that refuses it. No `comm_type` is no CP."""
    options, qkv, arguments = _call(feature, layout, CP_SIZE if comm_type else 1)
    options = {"deterministic": False, "check_ranks": False, "follow_nvte": False, **options}
    module = DotProductAttention(HEADS, qkv_format=layout, link_gb_per_s=350, **options)
    module.load_balancing_strategy = feature.get("LAYOUT", "dual_chunk_swap")
    if comm_type:
        module.cp_comm_type = comm_type
        module.cp_group = [Group(2), Group(2)] if comm_type == "a2a+p2p" else Group(CP_SIZE)
    try:
        module(*qkv, **arguments)
    except Planned as stopped:
        (context,) = stopped.args
    except (ValueError, NotImplementedError) as error:
        return error
    _, heads, kv_heads = context.plan.demands[0]
    batch, calls = context.geometry.batch, context.plan.calls
    return [
        Request(context.traits, x.tile.shape, batch * x.rows.copies, heads, kv_heads) for x in calls
    ]


def _as_if_installed(libraries):
    stack = ExitStack()
    found = cudnn.Versions("any", cudnn.OLDEST_CUDNN) if "cudnn" in libraries else "absent"
    stack.enter_context(patch.object(cudnn, "versions", lambda: found))
    stack.enter_context(patch.object(torch.cuda, "is_available", lambda: False))
    for kernel in flash.FLASH_2, flash.FLASH_3, flash.FLASH_4:
        is_there = kernel is flash.FLASH_2 and "flash" in libraries
        loaded = stand_in_adapter(2, FLASH_VERSION) if is_there else "absent"
        stack.enter_context(patch.dict(vars(kernel), loaded=loaded))
    stack.callback(forget_kernels)
    forget_kernels()
    return stack


def _refusals(outcomes):
    """`outcomes` has each feature's, by `cp_comm_type` and then by `qkv_format`."""
    for name, by_type in outcomes.items():
        for layout in QKV_FORMATS:
            refusing = [t for t in by_type if not isinstance(by_type[t][layout], list)]
            under = ", ".join(f"`{t}`" if t else "no CP" for t in refusing)
            if refusing:
                yield f"- {name} in {layout}" + f", under {under}" * (len(refusing) < len(by_type))


def _kernels(outcomes):
    def first(request):
        return next(k for k in selection.in_order(request) if not selection.objections(k, request))

    requests = {request for each in outcomes if isinstance(each, list) for request in each}
    return ", ".join(sorted({first(request).name for request in requests}))


def _dense_and_packed(by_type):
    dense, packed = (_kernels(x[layout] for x in by_type.values()) for layout in ("sbhd", "thd"))
    return dense if packed in (dense, "") else f"{dense}; packs: {packed}"


def _table(rows, *headers):
    """Without padding, so that one changed cell changes one line."""
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page():
    types = (None, *CP_COMM_TYPES)
    with (
        _as_if_installed(()),
        patch.object(plans, "hardware_of", lambda device: H100),
        patch.object(passes, "_attend", _stop),
    ):
        outcomes = {
            name: {t: {each: planned(feature, each, t) for each in QKV_FORMATS} for t in types}
            for name, feature in FEATURES.items()
        }
    kernels = {name: [] for name in FEATURES}
    for libraries in INSTALLS.values():
        with _as_if_installed(libraries):
            for name, cells in kernels.items():
                cells.append(_dense_and_packed(outcomes[name]))
    alike = defaultdict(list)
    for name, cells in kernels.items():
        alike[tuple(cells)].append(name)
    rows = [["; ".join(names), *cells] for cells, names in alike.items()]
    refused = "\n".join(_refusals(outcomes))
    return f"""\
# What is supported

Each feature in the table runs without context parallelism and under every `cp_comm_type`, in each
`qkv_format` ({", ".join(QKV_FORMATS)}). These are the exceptions:

{refused}

FP8 attention, KV caches and `score_mod` are
[delegated to TransformerEngine](transformer-engine-models.md#calls-that-te-still-runs).

The cells name the [kernels](backends.md) that `backend="auto"` picks for bf16 training on an H100
with torch 2.11. Each column adds a package: nvidia-cudnn-frontend, then flash-attn {FLASH_VERSION}.
Two names mean that the call's shape decides. `torch-blockwise` is plain torch, and slow.

{_table(rows, "Features", *INSTALLS)}

`python -m tests.support.support_page` writes this page from the code's own checks, and runs no
kernel. To test your install, use [`check` and `doctor`](commands.md).
"""


if __name__ == "__main__":
    PAGE.write_text(page())
