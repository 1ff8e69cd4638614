"""Turn one attention module of TransformerEngine (TE) into ours, where it stands.

The object stays the same, and only its class changes. So whatever refers to it reaches ours: its
parents, containers, closures, compiled wrappers, a bound `__call__` and the handles of its hooks.
It also stays an instance of TE's class, since frameworks look for that to turn on context
parallelism (CP), and skip any other module.
"""

import copy
import gc
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from types import MethodType
from typing import Any, NoReturn

import torch

from ..adapters import transformer_engine
from ..attention import CpGroup, DotProductAttention
from ..config import Config, ConfigError
from ..te.settings import STRATEGIES, layout_of


class SwappedAttention(DotProductAttention):
    """Has the settings of `original`, which is the `place[0]`-th of a model's `place[1]`."""

    def __init__(self, original: Any, settings: Config, place: tuple[int, int]) -> None:
        deterministic = settings.deterministic
        super().__init__(
            **transformer_engine.arguments_of(original),
            backend=settings.backend,
            follow_nvte=settings.backend is None,
            deterministic=original.deterministic or None
            if deterministic is None
            else deterministic,
            check_ranks=settings.check_ranks,
            link_gb_per_s=settings.link_gb_per_s,
        )
        self.settings, self.place = settings, place
        self.set_context_parallel_group(*transformer_engine.cp_group_of(original))

    def set_context_parallel_group(
        self,
        cp_group: CpGroup,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "auto",
        load_balancing_strategy: Any = "dual_chunk_swap",
    ) -> None:
        """The config's `cp_comm_type` wins, and "p2p", which TE's layers default to, is "auto"."""
        cp_comm_type = self.settings.layer_cp_comm_type(cp_comm_type, *self.place)
        layout = self.settings.layout
        if layout and cp_group is not None and layout != layout_of(load_balancing_strategy):
            raise ConfigError(
                f"cp_attention.layout is {layout}, but the model's load_balancing_strategy is "
                f"{load_balancing_strategy!r}. Pass {STRATEGIES[layout]!r} to "
                "set_context_parallel_group, or remove the layout key."
            )
        super().set_context_parallel_group(
            cp_group, cp_global_ranks, cp_stream, cp_comm_type, load_balancing_strategy
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The class of a swapped module is made at run time, so pickle cannot find it by name."""
        return _blank_module, (), self.__getstate__()


def _blank_module() -> SwappedAttention:
    """Where TE is missing, there is no class of TE's for a framework to look for."""
    has_te = not transformer_engine.why_unavailable()
    kind: Any = _swapped_class(transformer_engine.attention_class()) if has_te else SwappedAttention
    return kind.__new__(kind)


@cache
def _swapped_class(theirs: type) -> type:
    return type(SwappedAttention.__name__, (SwappedAttention, theirs), {"__module__": __name__})


@dataclass(frozen=True)
class _RetiredBackend:
    """Only TE's own function calls one, as in `te.DotProductAttention.forward(module, ...)`."""

    module_name: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"TransformerEngine's own forward was called on {self.module_name!r}, which "
            "swap_attention has swapped. Call the module itself."
        )


def convert(module: Any, ours: SwappedAttention, name: str) -> None:
    """Give `module` the class and the settings of `ours`, which was built from it."""
    theirs = _copy_without_hooks(module)
    of_every_module = vars(torch.nn.Module())
    vars(module).update({k: v for k, v in vars(ours).items() if k not in of_every_module})
    vars(module).update(dict.fromkeys(module._modules, _RetiredBackend(name)))
    module._modules.clear()
    object.__setattr__(module, "__class__", _swapped_class(transformer_engine.attention_class()))
    module._delegate.adopt(module, theirs)


def _copy_without_hooks(module: Any) -> Any:
    """For the calls that TE still runs. Hooks fire around ours, and must not fire twice."""
    twin = copy.copy(module)
    torch.nn.Module.__init__(twin)
    for name in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training":
        vars(twin)[name] = copy.copy(vars(module)[name])
    return twin


def stale_methods(modules: Collection[Any]) -> Iterator[tuple[Any, str]]:
    """Each module and name of a bound method that somebody holds, and that ours would override.

    A bound method keeps TE's function whatever becomes of the class. It may be held anywhere, also
    outside the model, so only the garbage collector can find it.
    """
    theirs = transformer_engine.attention_class()
    ours, identities = _swapped_class(theirs), set(map(id, modules))
    overridden = {
        id(getattr(theirs, name)): name
        for name in dir(theirs)
        if getattr(theirs, name, None) is not getattr(ours, name, None)
        and callable(getattr(theirs, name))
    }
    gc.collect()  # A method that only garbage holds will never run.
    objects = gc.get_objects()
    # The wrapper that torch.compile makes of a module notes its `forward`, but calls the module.
    wrappers = (vars(each) for each in objects if torch.nn.Module in type(each).__mro__)
    notes = {id(wrapper.get("_torchdynamo_orig_callable")) for wrapper in wrappers}
    for each in objects:
        is_theirs = type(each) is MethodType and id(each.__self__) in identities
        if is_theirs and id(each.__func__) in overridden and id(each) not in notes:
            yield each.__self__, overridden[id(each.__func__)]
