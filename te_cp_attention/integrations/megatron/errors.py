"""What cannot follow a layout."""

from te_cp_attention.integrations.errors import SwitchError


def cannot_follow(layout: str, what: str, fix: str = "") -> SwitchError:
    advice = f"{fix}, or remove" if fix else "Remove"
    return SwitchError(f"cp_attention.layout is {layout}, but {what}. {advice} the layout key.")
