"""Draw a mask, with each query's row in the colour of the rank that holds it."""

from pathlib import Path

import numpy as np

from ..indexing import Ints
from ..problem import Problem
from ..sharding import chunks_of
from .options import UsageError
from .workload import Workload

MOST_PIXELS = 1024
NOBODY = -1


def coloured_mask(problem: Problem, workload: Workload) -> tuple[Ints, Ints]:
    """Each sampled token's rank, and each sampled pair's: the query's, or NOBODY if hidden."""
    documents, samples = problem.queries, min(workload.tokens, MOST_PIXELS)
    token = (2 * np.arange(samples) + 1) * workload.tokens // (2 * samples)
    chunks = chunks_of(documents.offsets, workload.cp_size, workload.layout)
    held = chunks.length > 0
    order = chunks.start[held].argsort()
    owner = np.nonzero(held)[0][order][chunks.start[held][order].searchsorted(token, "right") - 1]
    document = documents.offsets.searchsorted(token, "right") - 1
    real = token < (documents.starts + documents.lengths)[document]
    lowest, highest = (bound[document, None] for bound in problem.bounds)
    ahead = token - token[:, None]
    visible = (document == document[:, None]) & (lowest <= ahead) & (ahead <= highest)
    return owner, np.where(visible & real & real[:, None], owner[:, None], NOBODY)


def draw(problem: Problem, workload: Workload, path: Path) -> None:
    try:
        from matplotlib import colormaps
        from matplotlib.colors import ListedColormap
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UsageError(
            f"--picture needs matplotlib ({error}). Install te-cp-attention[picture]."
        ) from None
    owner, pairs = coloured_mask(problem, workload)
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
