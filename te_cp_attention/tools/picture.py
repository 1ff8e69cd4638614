"""Draw a mask, with each query's row in the colour of the rank that holds it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..plan.planner import plan
from ..plan.problem import Placement, Problem
from ..plan.runs import Ints
from ..plan.tiling import KernelCall
from .options import UsageError
from .workload import Workload

MOST_PIXELS = 1024
NOBODY = -1


def _sampled_pairs(call: KernelCall, tokens: Ints) -> Iterator[tuple[Ints, Ints]]:
    """The pairs that `call` computes, as places in `tokens`."""
    assert call.locate is not None
    first, stop, _ = call.tile.row_ranges
    sides = zip(call.locate, (call.rows, call.keys), strict=True)
    positions = [locate()[x.index].reshape(call.rows.copies, -1) for locate, x in sides]
    for rows, keys in zip(*positions, strict=True):
        row, key = (np.isin(each, tokens).nonzero()[0] for each in (rows, keys))
        i, j = ((first[row, None] <= key) & (key < stop[row, None])).nonzero()
        yield tokens.searchsorted(rows[row])[i], tokens.searchsorted(keys[key])[j]


def coloured_mask(problem: Problem) -> tuple[Ints, Ints]:
    """Each sampled token's rank; and each pair's, if queries stay put. NOBODY computes the rest."""
    layout = problem.queries.layout
    samples = min(layout.tokens, MOST_PIXELS)
    tokens = (2 * np.arange(samples) + 1) * layout.tokens // (2 * samples)
    pairs, (runs, owners) = np.full((samples, samples), NOBODY), layout.chunks
    for rank in range(problem.size):
        for call in plan(problem, Placement(rank, "all_gather")).calls:
            for computed in _sampled_pairs(call, tokens):
                pairs[computed] = rank
    return owners[runs.stop.searchsorted(tokens, "right")], pairs


def draw(problem: Problem, workload: Workload, path: Path) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.colors import ListedColormap
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError(
            f"--picture needs matplotlib ({error}). Install te-cp-attention[picture]."
        ) from None
    owner, pairs = coloured_mask(problem)
    size, tokens = workload.cp_size, workload.tokens
    palette = colormaps["tab10"] if size <= 10 else colormaps["turbo"].resampled(size)
    colours = ListedColormap(palette(np.arange(size)))
    style = {"cmap": colours, "vmin": -0.5, "vmax": size - 0.5, "interpolation": "nearest"}
    figure = Figure(figsize=(6.4, 6), dpi=110, layout="constrained")
    strip, square = figure.subplots(2, 1, sharex=True, height_ratios=(1, 20))
    strip.imshow(owner[None], extent=(0, tokens, 1, 0), aspect="auto", **style)
    strip.set_yticks([0.5], ["held by"])
    shown = np.ma.masked_equal(pairs, NOBODY)
    image = square.imshow(shown, extent=(0, tokens, tokens, 0), aspect="auto", **style)
    square.set(xlabel="key", ylabel="query")
    ticks = range(0, size, -(-size // 16))
    figure.colorbar(image, ax=square, ticks=ticks, label="rank that holds the query", shrink=0.6)
    figure.suptitle(str(workload), fontsize=9, wrap=True)
    try:
        figure.savefig(path, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise UsageError(f"--picture {path} cannot be written: {error}") from None
