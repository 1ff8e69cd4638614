"""A selection of rows as the row operations get it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..plan.runs import Rows
from ..uploads import on_device


class Table(NamedTuple):
    size: int  # the rows that it selects
    runs: Tensor | None = None  # `Rows.table`; None is one range, which needs no upload
    first: int = 0  # of that range
    last_place: int = -1  # If it is given, places count backwards from it.
    has_blanks: bool = False


def table_of(rows: Rows, device: torch.device, distinct: bool = False) -> Table:
    if (part := rows.as_slice) is not None or not rows.count:
        return Table(rows.count, None, 0 if part is None else part.start)
    runs, count = rows.distinct_table if distinct else (rows.table, rows.count)
    last_place = rows.count - 1 if rows.backwards else -1
    return Table(count, on_device(runs, device), 0, last_place, rows.has_blanks)
