"""One rank's plan for a batch: its waves, their stages, and what its backward needs.

Eight causal tokens in zigzag on 2 ranks, under `p2p`, have one wave of two stages. Rank 0 attends
causally to its own 4 keys while it fetches 4 more, which only its last 2 queries see.
"""

from dataclasses import dataclass
from functools import cached_property

from .problem import Placement, Problem, Strategy, Tensors
from .stages import ring_schedule
from .strategy import choose
from .tile import Shape
from .tiling import KernelCall
from .traffic import Traffic
from .waves import Wave, ulysses_waves, whole_documents

Sizes = tuple[int, int, int, int]  # tokens, batch, heads and dim; an LSE has a dim of 1
KEY_SIDE = "k", "v"
FETCHED_KEYS = "fetched keys"  # K and V side by side, as they arrived


def name_in_wave(name: str, wave: Wave) -> str:
    return f"{name} of wave {wave.number}"


@dataclass(frozen=True, eq=False)
class Plan:
    strategy: Strategy
    tensors: Tensors
    rows: int  # of this rank's queries
    keys: int
    is_ragged: bool
    waves: list[Wave]

    @property
    def calls(self) -> list[KernelCall]:
        stages = (stage for wave in self.waves for stage in wave.schedule.stages)
        return [call for stage in stages for call in stage.calls]

    def sizes_in(self, wave: Wave | None) -> dict[str, Sizes]:
        """Of a wave's tensors. None stands for the caller's."""
        x, rows, keys = self.tensors, self.rows, self.keys
        heads, kv_heads = x.heads, x.kv_heads
        if wave and wave.queries and wave.keys:
            rows, heads = wave.queries.route.arriving, len(wave.queries.slots)
            keys, kv_heads = wave.keys.route.arriving, len(wave.keys.slots)
        return {
            "q": (rows, x.batch, heads, x.qk_dim),
            "k": (keys, x.batch, kv_heads, x.qk_dim),
            "v": (keys, x.batch, kv_heads, x.v_dim),
            "out": (rows, x.batch, heads, x.v_dim),
            "lse": (rows, x.batch, heads, 1),
        }

    @cached_property
    def saved_in_waves(self) -> tuple[str, ...]:
        """If Ulysses repeats no head, a rank's share is as large as its own, and so can stay."""
        queries, keys = self.waves[0].queries, self.waves[0].keys
        if queries is None or keys is None:
            return ()
        return ("q", "out", "lse") * queries.split.is_exact + KEY_SIDE * keys.split.is_exact

    @cached_property
    def saved(self) -> dict[str, Sizes]:
        """What the backward reads of what the forward got or made, besides a bias or a mask."""
        own, moved, schedule = self.sizes_in(None), self.saved_in_waves, self.waves[0].schedule
        saved = {name: sizes for name, sizes in own.items() if name not in moved}
        for wave in self.waves:
            saved |= {name_in_wave(name, wave): self.sizes_in(wave)[name] for name in moved}
        if schedule.saves_keys and (route := schedule.stages[-1].route):
            x = self.tensors
            saved[FETCHED_KEYS] = route.arriving, x.batch, 1, x.kv_heads * (x.qk_dim + x.v_dim)
            if len(schedule.stages) == 1:  # They include the rank's own.
                del saved["k"], saved["v"]
        return saved

    @cached_property
    def demands(self) -> list[tuple[Shape, int, int]]:
        """A shape, query heads and K/V heads. They stand for every rank's calls."""
        found = []
        for wave in self.waves:
            sizes = self.sizes_in(wave)
            (_, _, heads, _), (_, _, kv_heads, _) = sizes["q"], sizes["k"]
            found += [(shape, heads, kv_heads) for shape in wave.schedule.shapes]
        return found


def plan(problem: Problem, placement: Placement, strategy: Strategy | None = None) -> Plan:
    if problem.size == 1:
        strategy, waves = Strategy(1, 1), [Wave(whole_documents(problem))]
    else:
        traffic = Traffic.for_prices(problem)
        strategy = strategy or choose(traffic, placement)
        if strategy.head_ranks == 1:
            traffic = traffic if traffic.only_rank is None else Traffic(problem)
            waves = [Wave(ring_schedule(traffic, placement.rank, strategy.peers_per_stage))]
        else:
            waves = ulysses_waves(problem, placement.rank, strategy)
    shares = problem.queries.share, problem.keys.share
    return Plan(strategy, problem.tensors, *shares, problem.is_ragged, waves)
