"""Large products of parameters: a covering part by default, and all of it with `--long`."""

import pytest


def long(*values, **options):
    """A parameter that runs only with `--long`."""
    return pytest.param(*values, marks=pytest.mark.long, **options)


def covering(rows, columns, each=1):
    """Every row with every column. A row is a value, or a tuple of values.

    By default a row meets about `each` columns, evenly apart, and the next row the next ones.
    """
    return [
        (long if (across - down) % (len(columns) // each) else pytest.param)(
            *(row if isinstance(row, tuple) else [row]), column
        )
        for down, row in enumerate(rows)
        for across, column in enumerate(columns)
    ]
