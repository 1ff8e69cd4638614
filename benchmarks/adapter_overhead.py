"""Host time that the flash-attn adapter adds to a call: `python -m benchmarks.adapter_overhead`.

The adapter drives functions that have a release's real signature and do nothing. From its time we
subtract that of calling the same function directly, with the same arguments made beforehand. The
three gradient buffers of a backward therefore count against the adapter.
"""

import argparse
import inspect
import platform
import timeit
from functools import partial
from types import SimpleNamespace

import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash.signatures import signatures_at

RELEASES = {
    "2.5.8": (2, "2.5.8", "2.5.8"),
    "2.6.3": (2, "2.6.3", "2.6.3"),
    "2.8.3": (2, "2.8.3", "2.8.3"),
    "3.0.0": (3, "2025.12.4", "3.0.0"),
    "4.0.0b43": (4, "43", "4.0.0b43"),
}
BATCH, TOKENS, HEADS, DIM = 2, 16, 4, 64


def idle_module(generation: int, revision: str, result: tuple, record: list | None = None):
    body = "return result" if record is None else "record.append(dict(locals())); return result"
    scope = {"result": result, "record": record}
    signatures = signatures_at(generation, revision)
    for name, parameters in signatures.items():
        exec(f"def {name}({', '.join(parameters)}): {body}", scope)
    return SimpleNamespace(**{name: scope[name] for name in signatures})


def microseconds(call, repeats: int) -> float:
    """The fastest batch, since other load on the machine only ever adds time."""
    return min(timeit.repeat(call, number=200, repeat=repeats)) / 200 * 1e6


def added_time(release: str, varlen: bool, repeats: int) -> list[float]:
    """For the forward and the backward, on slices of one packed QKV tensor."""
    generation, revision, version = RELEASES[release]
    q, k, v = torch.zeros(BATCH, TOKENS, 3, HEADS, DIM, dtype=torch.bfloat16).unbind(2)
    lse = raw_lse = torch.zeros(BATCH, HEADS, TOKENS)
    keywords = {"causal": True}
    if varlen:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        lse = torch.zeros(HEADS, BATCH * TOKENS)
        raw_lse = raw_lse if release == "2.5.8" else lse
        cu = torch.arange(BATCH + 1, dtype=torch.int32) * TOKENS
        keywords |= {"cu_seqlens_q": cu, "cu_seqlens_k": cu.clone()}
        keywords |= {"max_seqlen_q": TOKENS, "max_seqlen_k": TOKENS}
    out = q.contiguous()
    echoes_inputs = release in ("2.5.8", "2.6.3")
    result = (out, q, k, v, out, raw_lse, None, None) if echoes_inputs else (out, raw_lse, None)

    def passes(module):
        adapter = flash_attn.load(module, version, rocm=False)
        forward = partial(adapter.forward, q, k, v, **keywords)
        return forward, partial(adapter.backward, out, q, k, v, out, lse, **keywords)

    received: list[dict] = []
    for call in passes(idle_module(generation, revision, result, received)):
        call()
    module, times = idle_module(generation, revision, result), []
    for call, arguments in zip(passes(module), received, strict=True):
        function = next(
            candidate
            for candidate in vars(module).values()
            if inspect.signature(candidate).parameters.keys() == arguments.keys()
        )
        direct = partial(function, **arguments)
        times.append(microseconds(call, repeats) - microseconds(direct, repeats))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50, help="batches of 200 calls")
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    print(f"Python {platform.python_version()}, torch {torch.__version__}; microseconds added\n")
    print("| Signature | Dense forward | Dense backward | Varlen forward | Varlen backward |")
    print("|---|---|---|---|---|")
    for release in RELEASES:
        times = added_time(release, False, repeats) + added_time(release, True, repeats)
        print(f"| {release} | {' | '.join(f'{time:.1f}' for time in times)} |")


if __name__ == "__main__":
    main()
