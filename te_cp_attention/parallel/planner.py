"""From a problem to this rank's plan. Integers only: no tensor, device or process group."""

from functools import lru_cache

from ..problem import Problem
from .cost import choose_strategy
from .plan import Placement, Plan, Strategy, Wave
from .relayout import head_waves, split_heads, team_wave
from .schedule import schedule_for
from .teams import teams_of

# Packs change with every microbatch. Their plans must last until the recompute of each microbatch
# in flight, and must not push out the dense plans, which are used for the whole run.
PACKED_PLANS_KEPT = 32
DENSE_PLANS_KEPT = 64


def build_plan(problem: Problem, placement: Placement, strategy: Strategy | None = None) -> Plan:
    strategy = strategy or choose_strategy(problem, placement)
    if strategy.head_ranks == 1:
        size, rank, layout = placement[:3]
        schedule = schedule_for(
            problem, size, rank, layout, strategy.peers_per_stage, placement.save_moved
        )
        return Plan(strategy, [Wave(schedule, slice(0, problem.heads), problem.kv_heads)])
    splits = split_heads(problem.heads, problem.kv_heads, strategy.head_ranks // strategy.teams)
    saves = (placement.save_moved and split.is_exact for split in splits)
    waves_of = head_waves if strategy.teams == 1 else team_wave
    return Plan(strategy, waves_of(problem, placement, strategy), *saves)


_packed_plan = lru_cache(PACKED_PLANS_KEPT)(build_plan)
_dense_plan = lru_cache(DENSE_PLANS_KEPT)(build_plan)


def plan_for(problem: Problem, placement: Placement) -> Plan:
    return (_packed_plan if problem.packed else _dense_plan)(problem, placement)


def forget_plans() -> None:
    _packed_plan.cache_clear()
    _dense_plan.cache_clear()
    teams_of.cache_clear()
