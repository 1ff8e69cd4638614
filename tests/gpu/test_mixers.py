"""What only the GPU's kernels of `convolve` and `recur` have."""

from dataclasses import replace

import pytest
import torch

from te_cp_attention import Partition
from te_cp_attention.tools.bench.link import replayed_rank
from tests.support.mixers import (
    Problem,
    assert_right,
    errors,
    inputs_of,
    joined,
    local_inputs,
    mixed,
    on_rank,
)
from tests.support.sweeps import long

pytestmark = pytest.mark.filterwarnings(
    "error:.* runs on plain torch(?!.*float64)", "ignore:.*float64"
)

STATES = {"strategy": "states"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mamba2", {"key_heads": 1, "heads": 20, "key_dim": 256}),  # as Granite 4
        ("mamba2", {"heads": 2, "key_dim": 48, "value_dim": 160, "dtype": torch.float16}),
        ("gated delta", {"key_heads": 3, "heads": 3, "key_dim": 96, "value_dim": 192}),  # OLMo
        long("gated delta", {"key_heads": 2, "heads": 2, "key_dim": 256}),
        long("kda", {"key_heads": 2}),
        ("convolution", {"width": 7, "dilation": 30, "activation": None, "has_bias": False}),
        ("convolution", {"heads": 3, "value_dim": 37, "batch": 2, "dtype": torch.float32}),
    ],
)
def test_other_sizes(threads, target, kind, changes):
    p = replace(Problem(kind).on(target), **changes)
    assert_right(threads.run(4, on_rank, p, "zigzag", None if kind == "convolution" else STATES), p)


@pytest.mark.parametrize("kind", ["gated delta", "kda", "mamba2"])
def test_on_32_ranks_the_error_is_at_most_1_3_times_that_on_one(threads, target, kind):
    """Too long for the oracle, so the reference is the twin in fp64, which the oracle checks."""
    p = replace(Problem(kind).on(target), real=(16384,), stored=(16384,))
    x = {name: each.double() for name, each in inputs_of(p).items()}
    dout = x.pop("dout")
    out = mixed(p, p.mask, {name: each.requires_grad_() for name, each in x.items()})
    out.backward(dout)
    exact = {"out": out.detach().cpu()} | {name: each.grad.cpu() for name, each in x.items()}
    unsplit = errors(joined([on_rank(None, p)]), exact)
    split = errors(joined(threads.run(32, on_rank, p, "zigzag", STATES)), exact)
    print(kind, {name: f"{split[name]:.2%} for {unsplit[name]:.2%}" for name in exact})
    assert all(split[name] <= 1.3 * unsplit[name] < 0.015 for name in exact)


@pytest.mark.parametrize("kind", ["gated delta", "mamba2", "convolution"])
def test_pieces_of_a_few_rows_and_ranks_with_only_padding(threads, target, kind):
    options = None if kind == "convolution" else STATES
    p = replace(Problem(kind).on(target), real=(90, 1), stored=(96, 96))
    for layout in 1, "contiguous":
        assert_right(threads.run(4, on_rank, p, layout, options), p)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gated delta", STATES),
        ("kda", STATES),
        ("mamba2", STATES),
        ("mamba2", {"strategy": "heads"}),
        ("convolution", {}),
    ],
)
def test_a_new_pack_never_waits_for_the_gpu(target, kind, options):
    first, second = Problem(kind).on(target), Problem(kind, (30, 170), (40, 176)).on(target)
    with replayed_rank(4, 1, 350) as group:
        for p, mode in (first, "default"), (second, "error"):
            part = Partition(p.mask, group, "zigzag")
            x, dout = local_inputs(p, part)
            torch.cuda.set_sync_debug_mode(mode)
            try:
                mixed(p, part, x, **options).backward(dout)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert all(each.grad is not None for each in x.values())


@pytest.mark.parametrize("kind", ["gated delta", "kda", "mamba2", "convolution"])
def test_two_runs_give_the_same_bits(threads, target, kind):
    p, options = Problem(kind).on(target), None if kind == "convolution" else STATES
    first, second = (threads.run(2, on_rank, p, "zigzag", options)[1][1] for _ in range(2))
    assert all(first[name].equal(second[name]) for name in first)


def test_what_no_kernel_takes_runs_on_torch_and_says_so(target):
    p = replace(Problem("decay by channel").on(target), real=(90, 1), stored=(96, 96))
    with pytest.warns(UserWarning, match="runs on plain torch.*a decay by channel"):
        assert_right([on_rank(None, p)], p)
