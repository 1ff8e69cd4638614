"""Choose a strategy, and write this rank's program for it."""

from collections.abc import Iterator

from .choice import candidates, moving_heads
from .heads import Wave, trading_waves, whole_documents
from .keys import schedule_for
from .passes import write_program
from .problem import Placement, Problem, Strategy
from .program import Program
from .survey import Survey

LIKELY_WITHIN = 3  # times the cheapest candidate's estimate


def choose(problem: Problem, placement: Placement, survey: Survey) -> Strategy:
    """It reads only the global problem and the link speed, so every rank chooses alike."""
    size, comm_type = problem.size, placement.comm_type
    ranks = placement.a2a_size if comm_type == "a2a+p2p" else size
    if ranks == 1 or comm_type == "p2p":
        return Strategy(1, 1)
    if comm_type == "all_gather":
        return Strategy(1, size - 1)
    if comm_type != "auto":
        best = min(moving_heads(problem, placement, ranks), key=lambda x: x.estimate.seconds)
    elif survey.share.fetched or survey.distances:
        best = candidates(problem, placement, survey)[0]
    else:  # Every rank has all that it needs.
        return Strategy(1, 1)
    return best.strategy


def plan(problem: Problem, placement: Placement, strategy: Strategy | None = None) -> Program:
    survey = Survey(problem)
    strategy = strategy or choose(problem, placement, survey)
    if problem.size == 1:
        waves = [Wave(whole_documents(problem))]
    elif strategy.head_ranks == 1:
        waves = [Wave(schedule_for(problem, placement.rank, strategy, survey))]
    else:
        waves = trading_waves(problem, placement.rank, strategy)
    shares = problem.queries.share, problem.keys.share
    return write_program(strategy, problem.tensors, waves, *shares, problem.size)


def likely_programs(problem: Problem, placement: Placement) -> Iterator[Program]:
    """What `auto` may choose for packs like this one, on the rank with the most kinds of calls."""
    survey = Survey(problem)
    found = candidates(problem, placement, survey) if survey.share.fetched else []
    rank = int(survey.fetched.argmax()) if survey.is_listed else placement.rank
    for strategy, estimate in found:
        if estimate.seconds <= LIKELY_WITHIN * found[0].estimate.seconds:
            yield plan(problem, placement._replace(rank=rank), strategy)
