"""The options of `plan` for masks that are more than documents and a band."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..mask import Mask
from .options import UsageError, positive
from .workload import Workload


def _spans(text: str) -> list[tuple[int, int]]:
    spans = []
    for part in text.split(","):
        if (match := re.fullmatch(r"\s*(\d{1,10}):(\d{1,10})\s*", part)) is None:
            raise argparse.ArgumentTypeError(f"{part!r} is no span. Write, say, 8:264,300:556")
        spans.append((int(match[1]), int(match[2])))
    return spans


def _parents(text: str) -> list[int]:
    parents = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?:([1-9]\d{0,5})x)?(root|\d{1,6})\s*", part)
        if match is None:
            raise argparse.ArgumentTypeError(f"{part!r} is no parent. Write, say, root,12x0")
        parents += [-1 if match[2] == "root" else int(match[2])] * int(match[1] or 1)
    return parents


def add_mask_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--spans", type=_spans, metavar="LIST", help="that see ahead, such as 8:264,300:556")
    add("--chunk", type=positive, metavar="N", help="a query sees only its own chunk")
    add("--sink-tokens", type=positive, metavar="N", help="seen at each document's start")
    add("--parents", type=_parents, metavar="LIST", help="of --documents as nodes: root,12x0")
    add("--intervals", type=Path, metavar="FILE", help="an .npz file of starts and stops")


def _refuse_beside(options: argparse.Namespace, flag: str, *others: str) -> None:
    given = [f"--{name.replace('_', '-')}" for name in others if getattr(options, name)]
    given += ["--mask no_mask"] * (options.mask != "causal")
    if given:
        raise UsageError(f"{flag} describes the whole mask. Leave {given[0]} out.")


def _intervals(path: Path) -> Mask:
    try:
        with np.load(path) as arrays:
            starts, stops = arrays["starts"], arrays["stops"]
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        how = "Write it with numpy.savez(file, starts=..., stops=...)"
        raise UsageError(f"--intervals {path} cannot be read: {error}. {how}.") from None
    return Mask.intervals(starts, stops)


def _described(options: argparse.Namespace, workload: Workload) -> tuple[str, Mask] | None:
    extras = {name: getattr(options, name) for name in ("spans", "chunk", "sink_tokens")}
    if options.intervals:
        _refuse_beside(options, "--intervals", *extras, "parents", "window", "documents", "tokens")
        return "intervals", _intervals(options.intervals)
    if options.parents:
        _refuse_beside(options, "--parents", *extras)
        if not options.documents:
            raise UsageError("--parents needs --documents, the length of each node.")
        filling = -sum(options.documents) % workload.multiple
        nodes = [*options.documents, filling], [*options.parents, -1]
        if len(options.documents) != len(options.parents):
            counts = f"{len(options.parents)} entries, and --documents {len(options.documents)}"
            raise UsageError(f"--parents has {counts}. Give each node one of both.")
        return "a tree", Mask.tree(*nodes, window_size=workload.window_size)
    given = {name: value for name, value in extras.items() if value}
    words = ", ".join(name.replace("_", " ") for name in given)
    return (words, workload.documents_mask(**given)) if given else None


def with_mask(options: argparse.Namespace, workload: Workload) -> Workload:
    try:
        if (found := _described(options, workload)) is None:
            return workload
        name, mask = found
        workload.layout_of(mask)
    except ValueError as error:
        raise UsageError(str(error)) from None
    return replace(workload, name=name, tokens=mask.tokens, pattern=lambda *_: mask)
