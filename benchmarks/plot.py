"""Draw the benchmark's efficiencies.

te-cp-attention bench --json > results.json
python -m benchmarks.plot results.json docs/img/efficiency.png
"""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the benchmark's efficiencies.")
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    cases = results["cases"]
    series = {
        "ours, auto": ("ours auto", "tab:blue"),
        "TE, best mode": ("TE .*", "tab:orange"),
        "TE, default (p2p; refuses windows)": ("TE p2p", "silver"),
    }
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for place, (label, (name, colour)) in enumerate(series.items()):
        times = [[ms for who, ms in x["ms"].items() if re.fullmatch(name, who)] for x in cases]
        shares = [
            100 * case["ideal_ms"] / min(ms) if ms else 0
            for case, ms in zip(cases, times, strict=True)
        ]
        rows = [row + 0.27 * (place - 1) for row in range(len(cases))]
        axes.barh(rows, shares, 0.27, label=label, color=colour)
    axes.set_yticks(range(len(cases)), [case["workload"]["name"] for case in cases])
    axes.invert_yaxis()
    axes.set_xlabel("efficiency at CP=8, % (one GPU's time / 8, over the slowest rank's)")
    figure.suptitle(results["method"], fontsize=8)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
