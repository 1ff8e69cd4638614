"""Bring keys to queries that stay where they are, in stages of one exchange and its calls."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from .problem import Problem, Strategy, Tensors
from .routes import Route, route_of, transfers_for
from .runs import Ints, Rows, Runs, Strided, exclusive_sum, expand_runs
from .slices import Slices
from .stripes import Stripes
from .survey import Survey
from .tile import Shape
from .tiling import Call, Keys, Locate, Tiler

# Fetched keys are saved for backward if they add no more than this to Q, K, V and the output. A
# pack of mostly whole documents has too little work to hide a second fetch, so it may save more.
SAVED_SHARE, SAVED_SHARE_IF_WHOLE = 1 / 16, 1 / 3


class Stage(NamedTuple):
    route: Route | None  # None: this rank's own keys
    calls: list[Call]
    uses_all: bool = False  # of the keys that arrive
    saved: bool = False  # so few keys that backward keeps them, instead of fetching them again


class Schedule(NamedTuple):
    stages: list[Stage]
    shapes: list[Shape]  # They stand for the calls of every rank.


class _Alike(NamedTuple):
    """Neighbours in a message of whom the same rows are needed, or who need the same."""

    ranks: list[int]
    slices: Slices  # in the rows of this rank and of any of them
    needed: Runs  # of the sender's rows


def _joined(x: Slices, problem: Problem) -> Slices:
    """Kernels measure ALiBi from a sequence's own diagonal, which a join would leave."""
    return x if problem.tensors.alibi else x.joined()


def _with_padding(problem: Problem) -> Slices:
    """Slices that reach at least as far: those that end a document run on through its padding.

    Documents end in any rank's chunk, so exact needs would differ between all pairs of ranks.
    """
    x, (first, stop) = problem.slices, problem.slices.shared_keys
    is_last = (x.q1 == x.k1) & (x.document != np.append(x.document[1:], -1))
    more = (problem.queries.offsets[x.document + 1] - x.q1) * is_last
    if problem.keys is not problem.queries or not more.any():
        return x
    lo, hi = x.lo - more * (first == x.k0), x.hi + more * ((stop == x.k1) & (x.hi > 0))
    return Slices(x.q0, x.q1 + more, x.k0, x.k1 + more, lo, hi, x.document).trimmed()


class _Peers:
    """The other ranks, as the `pieces` in this rank's rows see them. Alike ones share a part."""

    def __init__(self, pieces: Slices, layout: Stripes) -> None:
        self.pieces, self.layout, self._parts = pieces, layout, dict[int, Slices]()
        self.kinds: list[int] = layout.kinds_as_keys(pieces).tolist()

    def part_of(self, rank: int) -> Slices:
        if self.kinds[rank] not in self._parts:
            self._parts[self.kinds[rank]] = self.pieces.of_keys(self.layout.runs(rank))
        return self._parts[self.kinds[rank]]


def _counts(groups: list[_Alike], size: int) -> list[int]:
    counts = [0] * size
    for ranks, _, needed in groups:
        for rank in ranks:
            counts[rank] = needed.count
    return counts


def _sent_rows(groups: list[_Alike]) -> Rows:
    if len(groups) == 1 == len(groups[0].ranks):
        return Rows.of(groups[0].needed.start, groups[0].needed.length)
    runs = [Strided(x.start, x.length, 0, np.arange(len(to))[:, None]) for to, _, x in groups]
    count = sum(len(group.ranks) * group.needed.count for group in groups)
    if sum(len(group.ranks) for group in groups) == len(groups) > 0:
        return Rows.of(*Rows(count, runs=tuple(runs)).flat())
    return Rows(count, runs=tuple(runs), distinct=not groups)


class _Rank:
    """What a rank's queries see, and the calls for the keys of one buffer."""

    def __init__(self, problem: Problem, rank: int) -> None:
        queries, keys = problem.queries.layout, problem.keys.layout
        self.problem, self.rank, self.rows = problem, rank, queries.runs(rank)
        self.own_keys = self.rows if keys is queries else keys.runs(rank)
        self.pieces = problem.slices.of_queries(self.rows)[0]
        self.locate_rows = cache(self.rows.expanded)

    def tiler(self, locate_keys: Locate) -> Tiler:
        locate = self.locate_rows, cache(locate_keys)
        return Tiler(self.problem, self.problem.queries.share, locate)

    def _among(self, keys: Runs) -> Slices:
        return _joined(self.pieces.of_keys(keys), self.problem)

    def own_stage(self) -> Stage:
        tiler = self.tiler(self.own_keys.expanded)
        return Stage(None, tiler.calls(self._among(self.own_keys), Keys(self.own_keys.count)))

    def calls_on(self, start: Ints, length: Ints) -> list[Call]:
        """For runs of keys as they arrive. A band may cross them, so they are taken in order."""
        order = start.argsort()
        held = Runs(start[order], (start + length)[order])
        scattered = Runs(held.row[:-1], held.row[1:]), exclusive_sum(length)[order]
        tiler = self.tiler(partial(expand_runs, start, length))
        return tiler.calls(self._among(held), Keys(held.count, scattered=scattered))


class _Listed(_Rank):
    """Finds its messages in the survey's list of every rank's needs."""

    def __init__(self, problem: Problem, rank: int, survey: Survey) -> None:
        super().__init__(problem, rank)
        self.going, self.coming = transfers_for(survey.needs, problem.keys.layout, rank)

    def stage(self, distances: list[int]) -> Stage:
        size, ranks = self.problem.size, np.arange(self.problem.size)
        is_near = np.zeros(size, bool)
        is_near[distances] = True
        going = self.going.among(is_near[ranks - self.rank])
        coming = self.coming.among(is_near[self.rank - ranks])
        calls = self.calls_on(coming.start, coming.length) if len(coming.start) else []
        return Stage(route_of(going, coming, size), calls, uses_all=True)


class _Ring(_Rank):
    """Plans once for all the ranks that are alike, so its cost hardly grows with their number."""

    def __init__(self, problem: Problem, rank: int, reach: Slices) -> None:
        """Keys travel as if the mask were `reach`."""
        super().__init__(problem, rank)
        queries, keys = problem.queries.layout, problem.keys.layout
        self.sources = self.asked = _Peers(self.pieces, keys)
        if reach is not problem.slices:
            self.asked = _Peers(reach.of_queries(self.rows)[0], keys)
        self.destinations = _Peers(reach.transposed().of_queries(self.own_keys)[0], queries)
        self.known: dict[object, tuple[Slices, Runs]] = {}
        self.calls_of: dict[object, list[Call]] = {}
        self.sent: dict[object, Rows] = {}

    def _alike(self, distances: Iterable[int], sending: bool) -> list[_Alike]:
        """The ranks at `distances` after this one that take its keys, or that give it theirs."""
        ranks = sorted((self.rank + d) % self.problem.size for d in distances)
        views = [self.destinations] if sending else [self.sources, self.asked]
        found = []
        for kind, group in groupby(ranks, lambda rank: tuple([x.kinds[rank] for x in views])):
            members = list(group)
            if kind not in self.known:
                x, reach = views[0].part_of(members[0]), views[-1].part_of(members[0])
                needed = Runs.union(*(reach[:2] if sending else reach[2:4]))
                self.known[kind] = x if sending else _joined(x, self.problem), needed
            found.append(_Alike(members, *self.known[kind]))
        return [group for group in found if group.needed.count]

    def stage(self, distances: list[int]) -> Stage:
        size = self.problem.size
        senders = self._alike([-d for d in distances], sending=False)
        takers = self._alike(distances, sending=True)
        kind = tuple([(group.needed, len(group.ranks)) for group in takers])
        if kind not in self.sent:
            self.sent[kind] = _sent_rows(takers)
        route = Route(self.sent[kind], _counts(takers, size), _counts(senders, size))
        return Stage(route, self._calls(senders), self.asked is self.sources)

    def _calls(self, senders: list[_Alike]) -> list[Call]:
        tiler = self.tiler(partial(_arriving_positions, self.problem.keys.layout, senders))
        kind = tuple([(group.needed, len(group.ranks)) for group in senders])
        if kind in self.calls_of and not self.problem.tensors.is_positional:
            return [Call(*call[:4], tiler.locate) for call in self.calls_of[kind]]
        is_one = sum(len(group.ranks) for group in senders) == 1
        if is_one or (len(senders) <= 2 and all(group.slices.is_unmasked for group in senders)):
            calls, offset = [], 0
            for ranks, x, needed in senders:
                x = x.shifted(0, needed.before(x.k0) - x.k0)
                calls += tiler.calls(x, Keys(needed.count, offset, len(ranks)))
                offset += needed.count * len(ranks)
        else:
            calls = self.calls_on(*_arriving(self.problem.keys.layout, senders))
        self.calls_of[kind] = calls
        return calls


def _arriving(layout: Stripes, senders: list[_Alike]) -> Ints:
    """`[2, runs]`: the global starts and the lengths of a stage's keys, as they arrive."""
    runs = [layout.runs(rank).tokens_at(x.start, x.stop) for to, _, x in senders for rank in to]
    return np.concatenate(runs, 1)


def _arriving_positions(layout: Stripes, senders: list[_Alike]) -> Ints:
    return expand_runs(*_arriving(layout, senders))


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


def most_saved_keys(tensors: Tensors, rows: int, keys: int, mostly_whole: bool) -> float:
    share = SAVED_SHARE_IF_WHOLE if mostly_whole else SAVED_SHARE
    return share * (rows * tensors.heads / tensors.kv_heads + keys)


def _rounds(survey: Survey, peers: int) -> list[list[int]]:
    """The distances of each stage's senders. Few keys all come at once."""
    problem = survey.problem
    if survey.is_listed and survey.fetches_at_most(peers * problem.keys.share):
        return [list(range(1, problem.size))] if survey.fetched.any() else []
    distances = survey.distances
    if peers < len(distances) and survey.fetches_at_most(peers * problem.keys.share):
        return [distances]
    return [distances[at : at + peers] for at in range(0, len(distances), peers)]


def schedule_for(problem: Problem, rank: int, strategy: Strategy, survey: Survey) -> Schedule:
    """Every choice here follows from the global problem, so all ranks post the same exchanges."""
    reach = problem.slices if survey.is_exact else _with_padding(problem)
    ring = _Listed(problem, rank, survey) if survey.is_listed else _Ring(problem, rank, reach)
    tensors, rounds = problem.tensors, _rounds(survey, strategy.peers_per_stage)
    peers = max([strategy.peers_per_stage, *map(len, rounds)])
    shape = shape_on_any_rank(problem, peers, natural=False)
    together = strategy.together or tensors.alibi or (shape.varlen and problem.slices.has_window)
    if len(rounds) == 1 and together:
        # Each query meets all its keys in one call, its rank's own too. Nothing is merged, and
        # causal rows keep their diagonal.
        x = problem.slices
        natural = bool((x.hi == problem.diagonals[x.document]).all())
        stages, shape = [ring.stage([0, *rounds[0]])], shape_on_any_rank(problem, peers, natural)
    else:
        stages = [ring.own_stage(), *map(ring.stage, rounds)]
    shares = problem.queries.share, problem.keys.share
    room = most_saved_keys(tensors, *shares, survey.keeps_documents_whole)
    if len(rounds) == 1 and survey.fetches_at_most(room):
        stages[-1] = stages[-1]._replace(saved=True)
    return Schedule(stages, [shape])
