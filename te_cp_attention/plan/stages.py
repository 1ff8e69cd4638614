"""The ring: bring keys to queries that stay where they are, in stages of one exchange each.

On 4 ranks with one peer per stage, rank 1 first attends to its own keys, and then to those of the
ranks 0, 3 and 2, at the *distances* 1, 2 and 3. With three peers per stage they all come at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

from .problem import Problem
from .routes import Route, route_between, shares_for
from .runs import Rows, Runs, exclusive_sum, overlap_deeply
from .slices import Slices
from .tile import Shape
from .tiling import KernelCall, Keys, Tiler
from .traffic import Traffic

# Fetched keys are saved for backward if they add no more than this to Q, K, V and the output. A
# pack of mostly whole documents has too little work to hide a second fetch, so it may save more.
SAVED_SHARE, SAVED_SHARE_IF_WHOLE = 1 / 16, 1 / 3
# Queries times heads. Half as many still fill an H100 four times over. Halves take 9% off a ring
# of 64k causal tokens over 45 GB/s.
HALVED_FROM = 1 << 17


@dataclass(frozen=True, eq=False)
class Stage:
    number: int
    route: Route | None  # None: this rank's own keys
    find_calls: Callable[[], list[KernelCall]]

    @cached_property
    def calls(self) -> list[KernelCall]:
        """Found when they are needed, so that the GPU works on the stage before meanwhile."""
        return self.find_calls()

    @cached_property
    def keys_overlap_deeply(self) -> bool:
        return overlap_deeply([call.keys for call in self.calls])


@dataclass(frozen=True, eq=False)
class Schedule:
    stages: list[Stage]
    shapes: list[Shape]  # They stand for the calls of every rank, so that all refuse alike.
    saves_keys: bool = False  # those of its one fetch, which backward then does not repeat
    in_halves: bool = False  # of the heads, in backward

    @cached_property
    def rows_overlap_deeply(self) -> bool:
        return overlap_deeply([call.rows for stage in self.stages for call in stage.calls])

    @cached_property
    def keys_overlap_deeply(self) -> bool:
        """Its own keys get a gradient from its own calls, and one from each exchange."""
        own = [call.keys for stage in self.stages if not stage.route for call in stage.calls]
        return overlap_deeply(own + [stage.route.rows for stage in self.stages if stage.route])


class _Queries:
    """What one rank's queries see, and the calls for the keys of one buffer."""

    def __init__(self, problem: Problem, rank: int) -> None:
        self.problem, self.rank, self.rows = problem, rank, problem.queries.layout.runs(rank)
        self.locate_rows = cache(self.rows.expanded)

    @cached_property
    def pieces(self) -> Slices:
        return self.problem.slices.of_queries(self.rows)[0]

    def _calls(self, held: Runs, keys: Keys, positions: Rows) -> list[KernelCall]:
        x, locate = self.pieces.of_keys(held), (self.locate_rows, lambda: positions.index)
        tiler = Tiler(self.problem, self.rows.count, locate)
        # Kernels measure ALiBi from a sequence's own diagonal, which a join would leave. In a
        # pack's window it would give widths that no graph was built for.
        stays_apart = self.problem.tensors.alibi or (self.problem.is_ragged and x.has_window)
        return tiler.calls(x if stays_apart else x.joined(), keys)

    def calls_on_own_keys(self) -> list[KernelCall]:
        layout = self.problem.keys.layout
        held = self.rows if layout is self.problem.queries.layout else layout.runs(self.rank)
        return self._calls(held, Keys(held.count), Rows(held.start, held.length))

    def calls_on(self, arriving: Rows) -> list[KernelCall]:
        """`arriving` are global positions. A band may cross their runs, so they are sorted."""
        if not arriving.count:
            return []
        order = arriving.start.argsort(kind="stable")
        held = Runs(arriving.start[order], (arriving.start + arriving.length)[order])
        scattered = Runs(held.row[:-1], held.row[1:]), exclusive_sum(arriving.length)[order]
        return self._calls(held, Keys(held.count, scattered), arriving)


def shape_on_any_rank(problem: Problem, peers: int, natural: bool) -> Shape:
    x, size = problem.slices, problem.size
    rows, keys, (first, stop) = x.q1 - x.q0, x.k1 - x.k0, x.shared_keys
    is_cut_right = stop < x.k1
    windowed = bool((first > x.k0).any() or (is_cut_right & (x.q1 + x.hi > x.k1)).any())
    return Shape(
        rows=min(int(rows.max(initial=1)), problem.queries.share),
        keys=min(int(keys.max(initial=1)), problem.keys.share * min(peers + 1, size)),
        sequences=x.size if problem.is_ragged else 1,
        varlen=problem.is_ragged,
        causal=bool(is_cut_right.any()),
        windowed=windowed,
        square=not (is_cut_right & (rows != keys)).any()
        and not (size > 1 and (windowed or natural)),
        natural=natural,
    )


def most_saved_keys(problem: Problem) -> float:
    is_mostly_whole = problem.is_ragged and not problem.keys.layout.is_zigzag
    group = problem.tensors.heads // problem.tensors.kv_heads
    share = SAVED_SHARE_IF_WHOLE if is_mostly_whole else SAVED_SHARE
    return share * (problem.queries.share * group + problem.keys.share)


def can_run_in_halves(problem: Problem) -> bool:
    """Dropout must repeat the forward's calls, and a bias is not cut by heads."""
    tensors = problem.tensors
    is_plain = not (tensors.dropout or tensors.is_positional or problem.is_ragged)
    is_large = problem.queries.share * tensors.batch * tensors.heads >= HALVED_FROM
    return is_plain and is_large and tensors.kv_heads % 2 == 0


def rounds_of(traffic: Traffic, peers: int) -> list[list[int]]:
    """The distances of each stage's senders. Keys that fit into one stage all come at once."""
    problem = traffic.problem
    if traffic.fetched <= peers * problem.keys.share:
        return [list(range(1, problem.size))] if traffic.fetched else []
    distances = traffic.distances
    return [distances[at : at + peers] for at in range(0, len(distances), peers)]


def ring_schedule(traffic: Traffic, rank: int, peers: int) -> Schedule:
    """Every exchange follows from the global problem, so all ranks post the same ones."""
    problem, rounds = traffic.problem, rounds_of(traffic, peers)
    queries, size, x = _Queries(problem, rank), problem.size, problem.slices
    going, coming = shares_for(traffic.needs, problem.keys.layout, rank)

    # Only in one call with all its keys does a query keep the diagonal that fast ALiBi needs.
    is_one_call = len(rounds) == 1 and problem.tensors.alibi
    own = [rank] if is_one_call else []
    stages = [] if is_one_call else [Stage(0, None, queries.calls_on_own_keys)]
    for distances in rounds:
        takers, givers = (sorted((rank + way * d) % size for d in distances) for way in (1, -1))
        route, arriving = route_between(going, coming, takers, givers, own)
        stages.append(Stage(len(stages), route, partial(queries.calls_on, arriving)))

    natural = is_one_call and bool((x.hi == problem.diagonals[x.document]).all())
    return Schedule(
        stages,
        [shape_on_any_rank(problem, max([peers, *map(len, rounds)]), natural)],
        saves_keys=len(rounds) == 1 and traffic.fetched <= most_saved_keys(problem),
        in_halves=len(rounds) > 1 and can_run_in_halves(problem),
    )
