"""Without CP, from 1k to 64k tokens: our time and memory beside TransformerEngine's.

python -m benchmarks.without_cp
"""

from benchmarks.beside import WITHOUT_CP, report
from te_cp_attention.tools.bench.steps import TE, Contender


def main() -> None:
    report(WITHOUT_CP, Contender(TE, "p2p"))


if __name__ == "__main__":
    main()
