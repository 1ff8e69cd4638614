"""The benchmark's results, as a table and as JSON."""

import statistics
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

from .measure import AUTO, AUTO_IN_ZIGZAG, AUTO_WITH_PARTITION, Row
from .steps import OURS, TE, Contender


def method(gb_per_s: float | None, cluster: dist.ProcessGroup | None) -> str:
    where = f"A one-GPU replay, a rank at a time, over an emulated {gb_per_s or 350:g} GB/s link"
    if cluster is not None:
        where = f"{cluster.size()} real ranks"
    return f"{where}: {torch.cuda.get_device_name()}, torch {torch.__version__}, bf16."


def _efficiency(row: Row, contender: Contender | None, with_mode: bool = False) -> str:
    if contender is None or contender not in row.ms:
        return "refused" if contender in row.refused else "-"
    return f"{row.ideal_ms / row.ms[contender]:.0%}" + (f" {contender.mode}" if with_mode else "")


def speed_up(row: Row) -> float | None:
    """Of `auto`, over the peer's best mode."""
    best = row.best_forced(row.peer)
    return best and row.ms[best] / row.ms[AUTO]


def _cells(row: Row) -> dict[str, str]:
    cells = {"Case": row.workload.name, "Ideal, ms": f"{row.ideal_ms:.2f}"}
    cells |= {"Ours, ms": f"{row.ms[AUTO]:.2f}", "Ours, auto": _efficiency(row, AUTO)}
    for name, contender in ("with a Partition", AUTO_WITH_PARTITION), ("in zigzag", AUTO_IN_ZIGZAG):
        if contender in row.ms:
            cells[f"Ours {name}"] = _efficiency(row, contender)
    if forced := row.best_forced(OURS):
        cells["Ours, best forced"] = _efficiency(row, forced, with_mode=True)
    cells["Peak, MiB"] = f"{row.peak_mib[AUTO]:.0f}"
    if best := row.best_forced(row.peer):
        if row.peer == TE:
            cells["TE default"] = _efficiency(row, Contender(TE, "p2p"))
        cells[f"{row.peer} best"] = _efficiency(row, best, with_mode=True)
        cells[f"{row.peer} peak, MiB"] = f"{row.peak_mib[best]:.0f}"
        cells["Speed-up"] = f"{speed_up(row):.2f}x"
    return cells


def table(rows: list[Row]) -> str:
    """Markdown. A percentage is the ideal time over the slowest rank's."""
    text = tabulate(
        [_cells(row) for row in rows], "keys", "github", missingval="-", disable_numparse=True
    )
    if ratios := [ratio for row in rows if (ratio := speed_up(row))]:
        mean = statistics.geometric_mean(ratios)
        text += f"\n\nGeometric mean over {rows[0].peer}'s best mode: {mean:.2f}x"
    return text


def as_json(row: Row) -> dict[str, Any]:
    by_contender: dict[str, dict[Contender, Any]] = {
        "ms": row.ms,
        "peak_mib": row.peak_mib,
        "refused": row.refused,
    }
    named = {
        name: {str(who): x for who, x in found.items()} for name, found in by_contender.items()
    }
    workload = asdict(row.workload) | {"dtype": str(row.workload.dtype)}
    workload["pattern"] = row.workload.pattern and row.workload.pattern.__name__
    return {"workload": workload, "ideal_ms": row.ideal_ms, **named}
