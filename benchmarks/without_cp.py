"""Without CP, from 1k to 64k tokens: our time and memory beside TransformerEngine's.

python -m benchmarks.without_cp
"""

from benchmarks.beside import WITHOUT_CP, report
from te_cp_attention.tools.bench.steps import TE, Contender

if __name__ == "__main__":
    report(WITHOUT_CP, Contender(TE, "p2p"))
