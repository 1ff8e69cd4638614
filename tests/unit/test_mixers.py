"""The arguments of `convolve` and `recur`, and the trials of their kernels."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from te_cp_attention import Mask, Partition, convolve, recur
from te_cp_attention.backends.trial import judged
from te_cp_attention.mixers.kernels import (
    chain_torch,
    convolution_torch,
    recurrent_torch,
    selection,
    trial,
)
from te_cp_attention.mixers.kernels.protocol import ConvolutionKind, Kind
from te_cp_attention.plan.recurrence import Sizes

CPU, PACK = torch.device("cpu"), Mask.documents([0, 5, 8])


def of_recur(**changes):
    x = {name: torch.randn(8, 2, 4) for name in "qk"} | {"v": torch.randn(8, 4, 3), "part": PACK}
    return x | {"log_decay": -torch.rand(8, 4), "beta": torch.rand(8, 4)} | changes


def of_convolve(**changes):
    return {"x": torch.randn(8, 6), "weight": torch.randn(6, 4), "part": PACK} | changes


@pytest.mark.parametrize(("function", "arguments"), [(recur, of_recur), (convolve, of_convolve)])
@pytest.mark.parametrize(
    ("part", "words"),
    [
        (Mask.documents([0, 8], causal=False), "see later ones"),
        (Mask.documents([0, 8], spans=[(2, 5)]), "see later ones"),
        (Mask.documents([0, 8], window_size=(2, 0)), "has a window"),
        (Mask.documents([0, 8], chunk=4), "has chunks"),
        (Mask.tree([4, 2, 2], [-1, 0, 0]), "is a tree"),
        (Mask.documents([0, 16]), "covers 16 tokens, but the tensors have 8"),
        (Partition.of_rank(Mask.documents([0, 16]), 2, 0), r"partition.on\(group\)"),
        ([0, 8], r"part=\[0, 8\] cannot be used"),
    ],
)
def test_other_masks_are_refused_by_name(function, arguments, part, words):
    with pytest.raises(ValueError, match=words):
        function(**arguments(part=part))


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (recur, "q", torch.ones(8, 4, 4)),
        (recur, "k", torch.ones(8, 3, 4)),
        (recur, "v", torch.ones(8, 12)),
        (recur, "log_decay", torch.ones(8, 2)),
        (recur, "log_decay", None),
        (recur, "beta", torch.ones(8, 4, dtype=torch.int64)),
        (recur, "scale", -1.0),
        (recur, "normalize", "no"),
        (recur, "strategy", "ring"),
        (convolve, "x", torch.ones(8)),
        (convolve, "weight", torch.ones(6, 1, 4)),
        (convolve, "weight", torch.ones(5, 4)),
        (convolve, "weight", torch.ones(6, 257)),
        (convolve, "bias", torch.ones(5)),
        (convolve, "activation", "gelu"),
        (convolve, "dilation", 0),
    ],
)
def test_a_bad_argument_is_named(function, name, value):
    with pytest.raises(ValueError, match=f"^{name}="):
        function(**(of_recur if function is recur else of_convolve)(**{name: value}))


def test_mixed_dtypes_need_autocast_which_leaves_the_gates_alone():
    x = of_recur(v=torch.randn(8, 4, 3).bfloat16())
    with pytest.raises(TypeError, match=r"v torch\.bfloat16"):
        recur(**x)
    with torch.autocast("cpu"):
        found = recur(**x)
    assert found.equal(recur(**x | {name: x[name].bfloat16() for name in "qk"}))


def test_a_batch_of_only_padding_gives_zeros():
    nothing = Mask.documents([0, 0], cu_seqlens_padded=[0, 8])
    assert not recur(**of_recur(part=nothing)).any()
    assert not convolve(**of_convolve(part=nothing, bias=torch.ones(6))).any()


def test_the_scale_multiplies_the_result():
    x = of_recur()
    torch.testing.assert_close(recur(**x, scale=3.0), 6 * recur(**x))


def test_a_head_that_forgets_at_once_stays_finite():
    x = of_recur(log_decay=torch.full((8, 4, 4), -1e4, requires_grad=True))
    out = recur(**x)
    assert (
        out.isfinite().all() and not torch.autograd.grad(out.sum(), x["log_decay"])[0].isnan().any()
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_made_without_gradients_serves_training(mode):
    x = of_convolve(part=Mask.documents([0, 3, 8]), x=torch.randn(8, 6, requires_grad=True))
    with mode():
        wanted = convolve(**x)
    out = convolve(**x)
    out.mul_(2).sum().backward()
    assert out.equal(2 * wanted) and x["x"].grad.any()


def test_fake_tensors_give_the_shapes():
    with FakeTensorMode():
        x = of_recur(q=torch.randn(8, 2, 4, requires_grad=True))
        out = recur(**x)
        assert (out.shape, torch.autograd.grad(out.sum(), x["q"])[0].shape) == (
            (8, 4, 3),
            (8, 2, 4),
        )


def test_a_second_derivative_is_refused():
    x = of_convolve(x=torch.randn(8, 6, requires_grad=True))
    with pytest.raises(RuntimeError, match="convolve has no second derivative"):
        torch.autograd.grad(convolve(**x).sum(), x["x"], create_graph=True)


KIND = Kind(Sizes(1, 2, 16, 16, 4, True, False), True, torch.float32, CPU)


def without_first_states(walk, jobs, first, states):
    chain_torch.run(walk, jobs, None, states)


def without_maps(target, source, summaries, *others):
    chain_torch.scan(target, source, summaries._replace(rows=0 * summaries.rows), *others)


def faulty(**functions):
    return recurrent_torch.KERNEL._replace(chain=SimpleNamespace(**vars(chain_torch) | functions))


@pytest.mark.parametrize(
    ("kernel", "is_sound"),
    [
        (faulty(), True),
        (faulty(run=without_first_states), False),
        (faulty(scan=without_maps), False),
    ],
)
def test_the_trial_finds_a_lost_state(kernel, is_sound):
    assert judged(lambda: trial.measures_of_recurrent(kernel, KIND), CPU).passed == is_sound


def test_the_trial_finds_rows_that_were_not_fetched():
    def forward(taps, *others):
        return convolution_torch.forward(taps._replace(fetched=0 * taps.fetched), *others)

    kind = ConvolutionKind(8, 4, True, True, torch.float32, CPU)
    for kernel, is_sound in (convolution_torch.forward, True), (forward, False):
        each = convolution_torch.KERNEL._replace(forward=kernel)
        assert judged(lambda: trial.measures_of_convolution(each, kind), CPU).passed == is_sound  # noqa: B023


def test_a_kernel_that_fails_its_trial_gives_way_to_the_twin(monkeypatch):
    monkeypatch.setattr(selection, "_objections_to_recurrence", lambda _: [])
    monkeypatch.setattr(selection, "_recurrent_on_gpu", lambda _: faulty(scan=without_maps))
    kernel, detail = selection.recurrent_choice.__wrapped__(KIND)
    assert kernel is recurrent_torch.KERNEL and "failed its trial" in detail
