"""A stand-in for another library's sequence parallelism. It does none: only its origin counts."""

SOURCE = """
import functools

def wrapped(plain):
    @functools.wraps(plain)
    def ulysses(*args, **kwargs):
        return plain(*args, **kwargs)

    return ulysses
"""


def wrapped(plain, library="other_library"):
    """`plain`, behind a function of the module `library` that takes its name."""
    names = {"__name__": library}
    exec(SOURCE, names)
    return names["wrapped"](plain)
