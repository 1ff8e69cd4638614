"""From a public function's arguments to the operator, in the same way for every mixer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from .. import arguments as check
from ..mask import Mask
from ..operands import check_tokens
from ..partition import Partition
from ..runtime.agreement import checks_ranks, sharing_refusals
from ..runtime.groups import ranks_of
from ..runtime.operator import needs_grad
from ..shard_marks import check_marks
from . import operator
from .passes import Call, Options


class Arranged(NamedTuple):
    rows: Sequence[int]  # `[rows]` or `[batch, rows]`, as the caller has them
    operands: list[Tensor]  # Those that have rows have them along one axis.
    settings: tuple[Any, ...]
    scale: float = 1.0


def mixed(
    mixer: str,
    part: Mask | Partition,
    check_ranks: bool | None,
    marked: dict[str, Any],
    arranged: Callable[[], Arranged],
) -> list[Tensor]:
    """The output, and any more. `marked` are the arguments that `shard` may have cut."""
    wanted = "a Partition, or a Mask such as Mask.documents([0, 64])"
    check.instance("part", part, (Partition, Mask), wanted)
    group = part.checked_group("group", None) if isinstance(part, Partition) else None
    ranks, compares = ranks_of(group), checks_ranks(check_ranks)
    mask = (part.mask if isinstance(part, Partition) else part).encoded
    layout = part.layout.encoded if isinstance(part, Partition) and ranks.size > 1 else None

    def checked() -> Arranged:
        found = arranged()
        check_tokens(found.operands[0].size(0), ranks.size)
        if layout is not None:
            check_marks(marked, mask, layout, ranks)
        return found

    rows, x, settings, scale = sharing_refusals(checked, ranks, compares)
    is_traced = torch.compiler.is_compiling()
    if not is_traced and isinstance(x[0], FakeTensor):  # as when a tool estimates memory
        fake, is_traced = x[0].fake_mode.from_tensor, True
        mask, layout = fake(mask), None if layout is None else fake(layout)
    options = Options(mixer, settings, compares, any(map(needs_grad, x)), is_traced)
    out, *more = operator.mix(x, Call(mask, layout, math.prod(rows[:-1]), scale, ranks, options))
    return [out.unflatten(0, rows), *more]


def shaped(name: str, x: Any, like: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    """A floating-point tensor of one of `shapes`, beside `like`."""
    if not check.tensor(name, x).is_floating_point() or not any(x.shape == s for s in shapes):
        wanted = " or ".join([f"{list(shape)}" for shape in shapes])
        raise check.refusal(name, x, f"a floating-point tensor of the shape {wanted}")
    if x.device != like.device:
        raise ValueError(f"{name} is on {x.device}. Move it to {like.device}, where the rows are.")
    return x
