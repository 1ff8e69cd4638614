"""What cannot follow a layout."""

from te_cp_attention.integrations.errors import SwitchError
from te_cp_attention.layout import ZIGZAG

# No layout that a user names: zigzag over a whole pack, wherever its documents begin.
WHOLE_ROW = "whole-row zigzag"


def cannot_follow(layout: str, what: str, fix: str = "") -> SwitchError:
    if layout == WHOLE_ROW:
        other = "with shard_packed_batch, and without --dataloader-inter-document-masking"
        return SwitchError(
            "Megatron cut this batch as a whole row and not document by document, as it does for "
            f"--dataloader-inter-document-masking, but {what}. "
            f"{f'{fix}, or cut' if fix else 'Cut'} the batch {other}."
        )
    if layout == ZIGZAG:
        return SwitchError(f"The layout is zigzag, but {what}. {fix}.")
    advice = f"{fix}, or remove" if fix else "Remove"
    return SwitchError(f"cp_attention.layout is {layout}, but {what}. {advice} the layout key.")


def unread_positions() -> SwitchError:
    return SwitchError(
        "The batch has a tree or positions of its own, which Megatron's RoPE would not read. Use a "
        "GPTModel, and set cp_attention.layout to balanced."
    )
