"""A hybrid model's convolution and recurrence, as the commands check and time them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mask import Mask
from ..mixers.functional import convolve, recur
from ..partition import Partition
from ..plan.recurrence import Sizes

WIDTH = 4


class Mixer(NamedTuple):
    model: str  # whose sizes these are
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    is_delta_rule: bool = True  # Those normalize their keys, too.
    decays_by_channel: bool = False

    def sizes(self, dtype: torch.dtype) -> Sizes:
        fields = self._asdict() | {"element_size": dtype.itemsize}
        return Sizes._make(fields[name] for name in Sizes._fields)

    @property
    def sections(self) -> tuple[int, ...]:
        """Of a projected row: Q, K and V, which are convolved; a gate; beta; and the decay."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        decays = self.heads * (self.key_dim if self.decays_by_channel else 1)
        return keys, keys, values, values, self.heads * self.is_delta_rule, decays

    @property
    def channels(self) -> int:
        return sum(self.sections[:3])


MIXERS = {
    "gated-delta": Mixer("Qwen3.5", 16, 32, 128, 128),
    "kda": Mixer("Kimi Linear", 32, 32, 128, 128, decays_by_channel=True),
    "mamba2": Mixer("Nemotron-H", 8, 128, 128, 64, is_delta_rule=False),
}


class Kernels(NamedTuple):
    """With the arguments of `convolve` and `recur`, but for the partition."""

    convolve: Callable[..., Tensor]
    recur: Callable[..., Tensor]


def ours(part: Partition | Mask, check_ranks: bool | None = None, **options: Any) -> Kernels:
    shared: dict[str, Any] = {"part": part, "check_ranks": check_ranks}
    return Kernels(partial(convolve, **shared), partial(recur, **shared, **options))


def random_inputs(
    mixer: Mixer, rows: int, batch: int = 1, device: str = "cpu"
) -> tuple[Tensor, Tensor, Tensor]:
    """The projected rows, the convolution's weight and the output's gradient, in fp32."""
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    projected, weight = normal(batch, rows, sum(mixer.sections)), normal(mixer.channels, WIDTH)
    return projected, weight / 2, normal(batch, rows, mixer.heads * mixer.value_dim)


def mixed(mixer: Mixer, projected: Tensor, weight: Tensor, kernels: Kernels) -> Tensor:
    """`[batch, rows, channels]`. The first heads forget slowly, so that a lost state would show."""
    x, _, beta, decay = projected.split([mixer.channels, *mixer.sections[3:]], 2)
    q, k, v = kernels.convolve(x, weight, activation="silu").split(mixer.sections[:3], 2)
    wide = torch.promote_types(x.dtype, torch.float32)
    rates = torch.logspace(-4, 0, mixer.heads, dtype=wide, device=x.device)[:, None]
    log_decay = -rates * F.softplus(decay.to(wide)).unflatten(2, (mixer.heads, -1))
    return kernels.recur(
        *(each.unflatten(2, (mixer.key_heads, -1)) for each in (q, k)),
        v.unflatten(2, (mixer.heads, -1)),
        log_decay=log_decay if mixer.decays_by_channel else log_decay.squeeze(3),
        beta=(beta.to(wide) - 2).sigmoid() if mixer.is_delta_rule else None,
        normalize=mixer.is_delta_rule,
    ).flatten(2)
