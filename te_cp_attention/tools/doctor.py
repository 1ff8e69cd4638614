"""Show the versions found, flash-attn's detected signature and what each backend can do here."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tabulate import tabulate

from ..config import Config, load_config
from .survey import survey

# No single process can see these, and a replay on one GPU hides them.
NETWORK = (
    "The speed between CP ranks is measured in the first call and logged, unless link_gb_per_s is "
    "set. `te-cp-attention check` shows it.",
    "NCCL connects every pair of CP ranks, which is reported to take 2.6 GiB on each of 8 H100s, "
    "outside torch's allocator. NCCL_MAX_P2P_NCHANNELS bounds that.",
    "Keys go straight to each rank that needs them, and no rank passes them on. So under p2p and "
    "all_gather, a host of 8 GPUs receives 4.3, 6.2 and 7.1 times a ring's bytes at CP=16, 32 and "
    "64. If its GPUs share a network card, use a2a+p2p with each a2a group inside a host.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file with a cp_attention block")
    parser.add_argument(
        "--mixers", action="store_true", help="try the kernels of hybrid and sparse models"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")


def _line(text: str, depth: int = 1) -> str:
    margin = "  " * depth
    return textwrap.fill(text, 100, initial_indent=margin, subsequent_indent=margin + "    ")


def _pairs(values: dict[str, Any], missing: str) -> str:
    rows = [(name, missing if value is None else str(value)) for name, value in values.items()]
    return textwrap.indent(tabulate(rows, tablefmt="plain", disable_numparse=True), "  ")


def _libraries(report: dict[str, Any]) -> Iterator[str]:
    found = {name: report[name] for name in ("cudnn_frontend", "transformer_engine")}
    for name, library in (found | report["flash_attn"]).items():
        yield _line(f"{name}: {'loads' if library['available'] else library['reason']}")
        if library.get("newer_than_known"):
            yield _line("newer than any known release, so it is called by its signature alone", 2)
        for kind in "signatures", "quirks":
            yield from (_line(f"{key}: {text}", 2) for key, text in library.get(kind, {}).items())


def _kernel(title: str, objections: dict[str, list[str]]) -> Iterator[str]:
    runs = [call for call, reasons in objections.items() if not reasons]
    yield _line(f"{title} runs: {'; '.join(runs) or 'nothing'}")
    first, *others = objections.values()
    always = [reason for reason in first if all(reason in reasons for reasons in others)]
    if always:  # The rest would matter only once these are mended.
        yield from (_line(reason, 2) for reason in always)
        return
    for call, reasons in objections.items():
        if reasons:
            yield _line(f"not {call}: {'; '.join(reasons)}", 2)


def _trials(trials: dict[str, dict[str, dict[str, Any]]]) -> Iterator[str]:
    for kernel, verdicts in trials.items():
        failed = {call: each["detail"] for call, each in verdicts.items() if not each["passed"]}
        yield _line(f"{kernel} passed {len(verdicts) - len(failed)} of {len(verdicts)}")
        yield from (_line(f"FAILED {call}: {detail}", 2) for call, detail in failed.items())


def _text(report: dict[str, Any]) -> str:
    hardware = report["hardware"]
    kernels = [
        line
        for backend, members in report["backends"].items()
        for name, objections in members.items()
        for line in _kernel(f"{backend} ({name})", objections)
    ]
    mixers = [f"{name}: {x['kernel']} ({x['detail']})" for name, x in report["mixers"].items()]
    sections = {
        "Versions": _pairs(report["versions"], "not found"),
        "Hardware": _line(", ".join([hardware["kind"], *hardware["gpus"]])),
        "Network": "\n".join(map(_line, NETWORK)),
        "Libraries": "\n".join(_libraries(report)),
        "Config": _pairs(report["config"], "follows the framework"),
        "Kernel for each call (bf16 training, 32/8 heads of 128)": _pairs(report["chosen"], "NONE"),
        "Backends": "\n".join(kernels),
        "Trials against fp32 torch": "\n".join(_trials(report["trials"])),
        "Kernel for each mixer of a hybrid or sparse model (bf16)": "\n".join(map(_line, mixers)),
    }
    return "\n\n".join(f"{title}\n{body}" for title, body in sections.items())


def run(options: argparse.Namespace) -> int:
    config = Config() if options.config is None else load_config(options.config)
    try:
        report = {**survey(config, options.mixers), "network": NETWORK, "config": asdict(config)}
    except ChildProcessError as error:
        print(f"te-cp-attention doctor: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=1) if options.json else _text(report))
    return 0
