"""Seeded random problems at CP sizes 1 to 8, with threads as ranks. `--trials N` runs more."""

import random

import pytest
import torch

from te_cp_attention.backends import blockwise, splitting
from te_cp_attention.plan import stages, strategy, tiling, traffic
from tests.support.cases import (
    COMM_TYPES,
    LAYOUTS,
    STRATEGIES,
    Case,
    check_alone,
    check_on,
    fresh_plans,
    run_again,
)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--trials")))


def random_side(rng, layout, count, multiple, padded, left_padded, any_length):
    rooms = [multiple * rng.randint(1, 4)] * count
    if layout == "thd":
        unit = 1 if any_length else multiple
        rooms = [unit * rng.choice([0, 1, 1, 2, 3, 5, 9 * any_length]) for _ in range(count)]
        rooms[-1] += unit + -(sum(rooms) + unit) % multiple
    entries = []
    for room in rooms:
        real = rng.choice([room, room, rng.randint(0, room), min(room, 1)]) if padded else room
        entries.append((rng.randint(0, room - real) if left_padded and real else 0, real, room))
    return tuple(entries)


def random_case(rng, size):
    layout, shards = rng.choice(LAYOUTS), rng.choice(["zigzag", *STRATEGIES])
    any_length = shards != "zigzag"
    masks = ["no_mask", "causal", "causal", "causal_bottom_right"]
    mask = rng.choice(masks + ["arbitrary"] * (layout != "thd"))
    padded = layout == "thd" or (mask != "arbitrary" and rng.random() < 0.4)
    by_mask = padded and layout != "thd" and rng.random() < 0.5
    shape = layout, rng.randint(1, 5 if layout == "thd" else 3), size * (2 - any_length)
    sides = [random_side(rng, *shape, padded, by_mask, any_length) for _ in range(2)]
    window = rng.choice([0, 1, 2, 5, 11, 40]), 0 if "causal" in mask else rng.choice([0, 1, 6, 40])
    biases = ["no_bias"] * 4 + ["alibi"] + ["post_scale_bias", "pre_scale_bias"] * (layout != "thd")
    bias, kv_heads = rng.choice(biases), rng.randint(1, 4)
    shapes = ["default", "h", "bh"] if bias == "alibi" else ["1hss", "bhss", "b1ss", "11ss", "111s"]
    if padded and layout != "thd":
        mask = "padding" if mask == "no_mask" else f"padding_{mask}"
    return Case(
        layout,
        mask,
        queries=sides[0],
        keys=sides[1] if rng.random() < 0.4 else None,
        window=window if rng.random() < 0.5 else None,
        bottom_right=None if "causal" in mask else rng.choice([None, True, False]),
        heads=(kv_heads * rng.randint(1, 4), kv_heads),
        dims=rng.choice([None, None, None, (24, 16), (13, 5)]),
        softcap=rng.choice([0.0, 0.0, 0.0, 2.0]),
        bias=bias,
        bias_shape=rng.choice(shapes),
        softmax=rng.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
        max_logit=rng.random() < 0.15,
        lengths_from="attention_mask" if by_mask else "cu_seqlens",
        shards=shards,
        strides=rng.choice(["plain", "fused", "awkward"]),
        checkpoint=rng.random() < 0.15,
        magnitude=rng.choice([1.0, 1.0, 1e-3, 30.0]),
        seed=rng.randrange(1 << 30),
    )


@pytest.fixture
def small_limits(monkeypatch, seed, target):
    """Shrink the thresholds, so that tiny problems take the paths that large ones do.

    `auto` takes any of its candidates.
    """
    rng = random.Random(-seed)
    monkeypatch.setattr(stages, "HALVED_FROM", 0)
    saved_share = rng.choice([0, 10])
    for name in "SAVED_SHARE", "SAVED_SHARE_IF_WHOLE":
        monkeypatch.setattr(stages, name, saved_share)
    monkeypatch.setattr(traffic, "MOST_PRICED_CHUNKS", rng.choice([0, 2048]))
    monkeypatch.setattr(tiling, "SMALL_TRIANGLE_PAIRS", rng.choice([0, 1 << 30]))
    monkeypatch.setattr(strategy, "STAGE_BYTES", rng.choice([20_000, strategy.STAGE_BYTES]))
    monkeypatch.setattr(strategy.Estimate, "seconds", property(lambda x: hash((seed, *x)) % 97))
    monkeypatch.setattr(splitting, "MOST_SEQUENCES", rng.choice([2, splitting.MOST_SEQUENCES]))
    if target.device == "cpu":
        monkeypatch.setattr(splitting, "REACH", rng.choice([30_000, splitting.REACH]))
        monkeypatch.setattr(blockwise, "CPU_BLOCK_SCORES", 1)
    with fresh_plans():
        yield


def test_random_problem_matches_the_oracle(threads, target, seed, small_limits):
    rng = random.Random(seed)
    size = rng.randint(1, 8)
    case = random_case(rng, size)
    if target.device == "cpu":
        target = target._replace(dtype=torch.float64)
    comm_type = rng.choice(COMM_TYPES)
    if size == 1:
        check_alone(case, target)
    else:
        check_on(threads, case, target, comm_type, size)
    check_on(threads, case, target, comm_type, size, run_again)
