"""How long `deal_packs` takes for 4,096 web packs, on one core.

python -m benchmarks.dealing
"""

import timeit
from functools import partial

import numpy as np
from tabulate import tabulate

from te_cp_attention import deal_packs
from te_cp_attention.tools.bench.step.contenders import LLAMA
from te_cp_attention.tools.bench.step.packs import packs_of

PACKS, STAGES = 4096, (1, 4, 8, 16)


def main() -> None:
    work = np.array([LLAMA.of_pack(pack) for pack in packs_of("web", PACKS, seed=1)])

    def median_ms(replicas: int, stages: int) -> float:
        deal = partial(deal_packs, work.reshape(-1, replicas), stages)
        return 1e3 * np.median(timeit.repeat(deal, number=1, repeat=30))

    rows = [[n, *(median_ms(n, stages) for stages in STAGES)] for n in (1, 2, 8, 32, 128, 512)]
    print(tabulate(rows, ["Replicas", *(f"PP={n}, ms" for n in STAGES)], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
