"""What CUDA graph capture demands of the caches in this package."""

import torch

# A captured graph replays raw pointers, so what it read must outlive every cache eviction.
_captured: dict[int, object] = {}


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_for_replay(owner: object) -> None:
    _captured[id(owner)] = owner


def require_warm_up() -> None:
    """Refuse to fill a cache during capture, when nothing really runs."""
    if is_capturing():
        raise RuntimeError(
            "A call met a new shape during CUDA graph capture. Run one forward and backward "
            "with the same shapes before capturing."
        )
