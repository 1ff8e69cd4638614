"""`attend`: exact attention under any mask, alone or over a context-parallel (CP) group."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from . import arguments as check
from .backends.selection import switches_now
from .choices import BACKENDS
from .host_values import unwatched
from .layout import NAMES, UNNAMED, Layout
from .mask import Mask
from .operands import Operands, by_row, checked_qkv, per_head, slopes_of
from .partition import Partition
from .randomness import SEEDS, draw_seed
from .runtime import operator
from .runtime.agreement import checks_ranks, sharing_refusals
from .runtime.context import Inputs, Options
from .runtime.groups import Ranks, check_group, comm_type_for, group_of, ranks_of
from .runtime.passes import result_names
from .runtime.tracing import traced_where_possible
from .runtime.trackers import NO_TRACKER, Numbered
from .shard_marks import check_marks

_AXES = {3: "tokens", 4: "batch, tokens"}


@traced_where_possible
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Partition,
    *,
    group: Any = None,
    layout: Layout | str | None = None,
    cp_comm_type: str = "auto",
    return_lse: bool = False,
    return_max_logit: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    bias_before_scale: bool = False,
    alibi_slopes: Tensor | None = None,
    hidden: Tensor | None = None,
    backend: str = "auto",
    follow_nvte: bool = True,
    deterministic: bool | None = None,
    checkpoint: bool = False,
    check_ranks: bool | None = None,
    link_gb_per_s: float | None = None,
    layer_number: int | Tensor | None = None,
) -> Any:
    """Attention of this rank's rows, `[tokens, heads, dim]` or `[batch, tokens, heads, dim]`.

    Returns that shape with V's width; then, if asked for, a differentiable LSE of `q.shape[:-1]`
    and each head's greatest score. A `Partition` brings its group and layout along with its mask.
    `docs/attend.md` explains the keywords.
    """
    group = group_of("group", group)
    check_group("group", group)
    if isinstance(mask, Partition):
        if layout is not None:
            raise check.refusal("layout", layout, "None, since a Partition has its own")
        group, layout = mask.checked_group("group", group), mask.layout
        mask = mask.mask
    ranks, compares = ranks_of(group), checks_ranks(check_ranks)

    def arranged() -> tuple[Operands, Options, Tensor | None]:
        for name, each in ("q", q), ("k", k), ("v", v):
            check.tensor(name, each)
        if q.dim() not in _AXES:
            raise check.refusal("q", q, "[tokens, heads, size] or [batch, tokens, heads, size]")
        x = checked_qkv(("q", "k", "v"), q, k, v, _AXES[q.dim()], ranks.size)
        check.instance("mask", mask, Mask, "a Partition, or a Mask such as Mask.documents([0, 64])")
        rows, keys, values = (t.unsqueeze(1) if t.dim() == 3 else t.transpose(0, 1) for t in x)
        if bias is not None and alibi_slopes is not None:
            raise ValueError("bias and alibi_slopes are both given. Add the slopes into the bias.")
        if check.flag("bias_before_scale", bias_before_scale) and bias is None:
            raise ValueError("bias_before_scale=True, but bias is None. Pass one, or leave it out.")
        all_keys = keys.size(0) * ranks.size
        kind = "pre_scale_bias" if bias_before_scale else "post_scale_bias"
        operands = Operands(
            rows,
            keys,
            values,
            None if bias is None else by_row("bias", bias, rows, all_keys, floating=True),
            None if sinks is None else per_head("sinks", sinks, rows),
            None if hidden is None else by_row("hidden", hidden, rows, all_keys, floating=False),
            None if alibi_slopes is None else slopes_of(alibi_slopes, rows),
        )
        options = Options(
            scale=check.scale("scale", scale) or rows.size(3) ** -0.5,
            softcap=check.softcap(softcap),
            dropout=check.probability("dropout", dropout),
            link_gb_per_s=check.optional_positive("link_gb_per_s", link_gb_per_s),
            bias_type="alibi" if alibi_slopes is not None else "no_bias" if bias is None else kind,
            layout=_name_of(layout),
            comm_type=comm_type_for(group, cp_comm_type, "group"),
            backend=check.choose("backend", backend, BACKENDS),
            switches=switches_now(backend, check.flag("follow_nvte", follow_nvte)),
            deterministic=is_deterministic(deterministic_default(deterministic)),
            return_lse=check.flag("return_lse", return_lse),
            max_logit=check.flag("return_max_logit", return_max_logit),
            recompute=check.flag("checkpoint", checkpoint),
            check_ranks=compares,
        )
        assumed = layout.encoded if isinstance(layout, Layout) else options.layout
        check_marks({"queries": q, "keys": k, "values": v}, mask.encoded, assumed, ranks)
        return operands, options, _layer_as_tensor(layer_number)

    x, options, layer = sharing_refusals(arranged, ranks, compares)
    placed = layout.encoded if isinstance(layout, Layout) else None
    out, lse, max_logit = attend_rows(x, mask.encoded, placed, layer, ranks, options)
    results = [
        t.squeeze(1) if q.dim() == 3 else t.transpose(0, 1) for t in (out, lse) if t is not None
    ]
    results += [] if max_logit is None else [max_logit]
    return results[0] if len(results) == 1 else tuple(results)


def _name_of(layout: Any) -> str:
    if isinstance(layout, Layout):
        return ""
    return UNNAMED if layout is None else check.choose("layout", layout, NAMES)


def deterministic_default(deterministic: Any) -> bool | None:
    """The argument, or else True if TransformerEngine's variable asks for it."""
    given = check.optional_flag("deterministic", deterministic)
    is_asked = given is None and not check.switch("NVTE_ALLOW_NONDETERMINISTIC_ALGO", default=True)
    return True if is_asked else given


def is_deterministic(deterministic: bool | None) -> bool:
    return torch.are_deterministic_algorithms_enabled() if deterministic is None else deterministic


def lasting_layer_number(number: int) -> Tensor:
    """For a module to keep. It must serve training, in whatever mode the module was built."""
    with torch.inference_mode(False), unwatched():
        return torch.tensor(number, device="cpu")


def _layer_as_tensor(layer_number: Any) -> Tensor | None:
    """Layers that are compiled one by one share a graph only if their numbers are tensors."""
    wanted = "an integer from 0, a CPU tensor of one, or None"
    if not isinstance(layer_number, Tensor):
        if layer_number is None:
            return None
        number = check.integer("layer_number", layer_number, 0, 2**62, wanted)
        return torch.full((), number, dtype=torch.int64, device="cpu")
    if layer_number.numel() != 1 or not layer_number.is_cpu or layer_number.is_floating_point():
        raise check.refusal("layer_number", layer_number, wanted)
    return layer_number


def attend_rows(
    x: Operands,
    mask: Tensor,
    layout: Tensor | None,
    layer: Tensor | None,
    ranks: Ranks,
    options: Options,
    tracker: Numbered = NO_TRACKER,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`attend` on checked operands: the output, the LSE and the greatest scores."""
    is_traced, seed = torch.compiler.is_compiling(), None
    if not is_traced and isinstance(x.q, FakeTensor):  # as when a tool estimates memory
        fake, is_traced = x.q.fake_mode.from_tensor, True
        mask, layout, layer = fake(mask), None if layout is None else fake(layout), None
    if options.dropout and is_traced:  # A draw that the compiler sees, so its recompute replays it.
        seed = torch.randint(SEEDS, (), device="cpu")
    elif options.dropout:
        seed = draw_seed(x.q.device, tracker.getter)
    options = options._replace(
        tracker=tracker.number if is_traced else 0,
        needs_grad=any(map(operator.needs_grad, (x.q, x.k, x.v, x.bias, x.sinks))),
        bias_needs_grad=operator.needs_grad(x.bias),
        is_traced=is_traced,
    )
    inputs = Inputs(*x, seed, mask, layout, layer)
    found = operator.attend(inputs, options, ranks)
    results = dict(zip(result_names(inputs, options, ranks), found, strict=False))
    lse = results["lse"].permute(2, 0, 1) if options.return_lse else None
    return results["out"], lse, results.get("max_logit")
