"""The error that `run` turns into its exit status."""


class SwitchError(RuntimeError):
    """`cp_attention` is enabled, but no layer uses it, or something cannot follow its layout."""


def cannot_follow(layout: str, what: str, fix: str = "") -> SwitchError:
    advice = f"{fix}, or remove" if fix else "Remove"
    return SwitchError(f"cp_attention.layout is {layout}, but {what}. {advice} the layout key.")
