"""Megatron's own scheduler of dynamic context parallelism, which `bench --step` compares with."""

from importlib import import_module

_MODULE, _CLASS = "megatron.core.datasets.data_schedule", "DefaultDynamicCPScheduler"


def why_no_dynamic_cp() -> str | None:
    try:
        getattr(import_module(_MODULE), _CLASS)
    except Exception as error:  # A broken install raises anything.
        return f"its scheduler cannot be loaded ({type(error).__name__}: {error})"
    return None


def dynamic_cp_turns(lengths: list[int], ranks: int, rows: int) -> list[list[list[int]]]:
    """For each microbatch and rank, the numbers of its group's documents. A rank holds `rows`."""
    scheduler = getattr(import_module(_MODULE), _CLASS)(rows, 1, ranks, None)
    return scheduler.get_groups_and_subsamples(list(enumerate(lengths)))
