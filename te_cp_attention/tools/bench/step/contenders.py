"""Each contender's steps, from the lines that were fitted to the replay."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from ....adapters.megatron_scheduler import dynamic_cp_turns
from ....dealing import AttentionWork, ModelWork, deal_packs
from ....layout import BALANCED
from ....plan.runs import Ints
from .packs import CP_SIZE, PACK, ROWS, Case, packs_of, squares_of
from .playing import Turn, step_ms

# Llama 3 8B without its embedding, as the switch would weigh it.
LLAMA = ModelWork(7_505_000_000, (AttentionWork(32, 32, 128, 128),))
TE, OURS_DEALT = "TE's best mode", "Ours, dealt"


class Line(NamedTuple):
    """A microbatch's time through the whole model, for one mode and CP size."""

    mode: str  # our layout, or a cp_comm_type of TransformerEngine
    cp_size: int
    ms_per_row: float
    ms_per_square: float  # of the documents' lengths, over the CP size
    worst_miss: float  # relative, among the packs that were timed

    @staticmethod
    def terms(mode: str, pack: Ints, cp_size: int) -> tuple[float, float]:
        """Zigzag pads each document."""
        padded = pack if mode == BALANCED or cp_size == 1 else pack + -pack % (2 * cp_size)
        return float(padded.sum()) / cp_size, squares_of(pack) / cp_size

    @staticmethod
    def fitted(mode: str, cp_size: int, packs: list[Ints], ms: np.ndarray) -> "Line":
        terms = np.array([Line.terms(mode, pack, cp_size) for pack in packs]) / ms[:, None]
        rates = np.linalg.lstsq(terms, np.ones(len(ms)), rcond=None)[0]
        miss = float(np.abs(terms @ rates - 1).max())
        return Line(mode, cp_size, float(rates[0]), float(rates[1]), miss)

    def ms(self, pack: Ints, cp_size: int) -> float:
        rows, squares = self.terms(self.mode, pack, cp_size)
        return self.ms_per_row * rows + self.ms_per_square * squares


def _static(line: Line, packs: list[Ints], order: Ints) -> list[Turn]:
    ms = np.array([line.ms(pack, CP_SIZE) for pack in packs])
    return [Turn(np.full(len(row), CP_SIZE), ms[row]) for row in order]


def _dynamic(lines: list[Line], packs: list[Ints], ranks: int) -> Iterator[Turn]:
    """In its favour, a group beyond one host and a group that is part empty pay the same rates."""
    lengths = np.concatenate(packs)

    def ms(documents: list[int], size: int) -> float:
        fitting = (x for x in lines if x.mode != BALANCED and x.cp_size == min(size, CP_SIZE))
        return min(line.ms(lengths[documents], size) for line in fitting)

    for by_rank in dynamic_cp_turns(lengths.tolist(), ranks, ROWS):
        groups = [(documents, len(list(same))) for documents, same in groupby(by_rank)]
        yield Turn(np.array([size for _, size in groups]), np.array([ms(*x) for x in groups]))


def _seconds(steps: list[list[Turn]], stages: int) -> np.ndarray:
    """Of a mean step: with replicas apart, and in lockstep."""
    ms = [
        [step_ms(turns, stages), step_ms([turn.in_lockstep for turn in turns], stages)]
        for turns in steps
    ]
    return np.mean(ms, 0) / 1e3


def played(case: Case, lines: list[Line]) -> dict[str, list[float]]:
    """For each contender, the seconds of a step. The deal knows FLOPs, and no times."""
    steps = [packs_of(case.lengths, case.tokens // PACK, 1 + seed) for seed in range(case.steps)]
    given = np.arange(case.tokens // PACK).reshape(-1, case.replicas)
    work = (np.array([LLAMA.of_pack(pack) for pack in packs])[given] for packs in steps)
    dealt = [deal_packs(each, case.stages) for each in work]

    def best(is_ours: bool, orders: list[Ints]) -> np.ndarray:
        own = (x for x in lines if x.cp_size == CP_SIZE and (x.mode == BALANCED) == is_ours)
        pairs = list(zip(steps, orders, strict=True))
        return np.min([_seconds([_static(x, *p) for p in pairs], case.stages) for x in own], 0)

    dynamic = [list(_dynamic(lines, packs, case.replicas * CP_SIZE)) for packs in steps]
    found = {
        TE: best(False, [given] * case.steps),
        "Ours": best(True, [given] * case.steps),
        "TE, dealt": best(False, dealt),
        "Dynamic CP on TE": _seconds(dynamic, case.stages),
        OURS_DEALT: best(True, dealt),
    }
    return {name: seconds.tolist() for name, seconds in found.items()}


def table(results: dict[str, dict[str, list[float]]]) -> str:
    """Speed-ups over TE's best mode. In brackets, where replicas meet in every layer."""

    def cell(name: str, found: dict[str, list[float]]) -> str:
        if name == TE:
            return "{:.1f} s ({:.1f} s)".format(*found[TE])
        return "{:.2f}x ({:.2f}x)".format(*np.divide(found[TE], found[name]))

    rows = [
        {"Lengths, DP x CP x PP, tokens": case} | {name: cell(name, found) for name in found}
        for case, found in results.items()
    ]
    return tabulate(rows, "keys", "github")
