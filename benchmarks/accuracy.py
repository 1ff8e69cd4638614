"""bf16 gradient error against fp64, without CP, at CP=2 and at CP=32, with threads as ranks.

python -m benchmarks.accuracy
"""

import torch

from tests.support.cases import COMM_TYPES, Case, Target, assemble, expected, run_on_rank
from tests.support.threads import Threads

GRADIENTS = "dq", "dk", "dv"


def errors(
    case: Case, target: Target, size: int, comm_type: str, a2a_size: int = 1
) -> torch.Tensor:
    if size == 1:
        found = assemble(case, [run_on_rank(None, case, target)])
    else:
        found = assemble(case, Threads(a2a_size).run(size, run_on_rank, case, target, comm_type))
    exact = expected(case, target)
    return torch.stack(
        [(found[name] - exact[name]).norm() / exact[name].norm() for name in GRADIENTS]
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    target, tokens = (
        Target("cuda" if on_gpu else "cpu", "auto", torch.bfloat16, 128),
        2048 if on_gpu else 512,
    )
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {tokens} tokens, 32/8 heads of 128"
    )
    for mask in "causal", "no_mask":
        case = Case("bshd", mask, ((0, tokens, tokens),), heads=(32, 8)).on(target)
        alone = errors(case, target, 1, "auto")
        print(f"{mask}: relative L2 error of dQ, dK, dV without CP:", *(f"{x:.2e}" for x in alone))
        for comm_type in COMM_TYPES:
            # Two ranks cannot have both levels of a2a+p2p. It keeps its ring there, and is 2 x 16
            # at CP=32; with no ring it is a2a, whose error is that without CP.
            two, many = errors(case, target, 2, comm_type), errors(case, target, 32, comm_type, 2)
            ratios = f"{(many / two).max():.3f} x CP=2, {(many / alone).max():.3f} x no CP"
            print(f"  {comm_type:10} at CP=32, the worst of the three: {ratios}", flush=True)


if __name__ == "__main__":
    main()
