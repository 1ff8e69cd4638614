"""Follow the int32 tensors that a script moves to the GPU, so that the host knows their values.

After `x = loaded.cuda()`, the view `x[0, :3]` holds what `loaded[0, :3]` held at that moment. A
tensor that was computed on the GPU, received, or written in place is not known.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode

_MOST_ENTRIES = 1 << 22  # Megatron's data set gives a pack an offset for each of its tokens.


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _is_upload(source: Any, moved: Tensor) -> bool:
    """An inference tensor has no version, so a write to it would not show."""
    is_plain = type(source) is Tensor and source.is_cpu and source.layout == torch.strided
    is_small = moved.dtype == torch.int32 and 0 < moved.numel() <= _MOST_ENTRIES
    return is_plain and is_small and not moved.is_cpu and not moved.is_inference()


class Moves(TorchFunctionMode):
    """It changes no result. It is on only while a forward step takes its batch."""

    def __init__(self) -> None:
        super().__init__()
        # By address. Each moved tensor is held, so that no other can get its memory.
        self._known: dict[int, tuple[Tensor, int, Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return result
        if (func is Tensor.cuda or func is Tensor.to) and _is_upload(args[0], result):
            values = torch.empty_strided(
                result.shape, result.stride(), dtype=torch.int32, device="cpu"
            )
            self._known[_address(result)] = result, result._version, values.copy_(args[0])
        return result

    @torch._disable_dynamo
    def leave(self, *_: Any) -> None:
        """Under a mode that the script has entered since, it must stay until that one ends."""
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)

    def values_of(self, x: Tensor) -> Tensor | None:
        """On the CPU, if `x` is a view of a moved tensor that torch has not written to since."""
        if x.dtype != torch.int32 or _address(x) not in self._known:
            return None
        moved, version, values = self._known[_address(x)]
        if moved._version != version:
            return None
        return values.as_strided(x.shape, x.stride(), x.storage_offset())
