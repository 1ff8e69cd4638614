"""Vision-language models on NCCL ranks, against eager attention in fp32 on the CPU."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.integrations.test_transformers_pictures import FAMILIES, models
from tests.support.model_checks import RIGHT, each_alone, picture_calls, results_of, verdicts
from tests.support.tiny_models import tiny_model


def moved(calls, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), calls)


def faults_in_fp32(place, family, device):
    model, eager, documents = models(family)
    calls = moved(picture_calls(eager, documents), device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # for a tower's convolution
        found = verdicts(model.to(device), place.group, calls)
    return {name: end for name, end in found.items() if end[0] != RIGHT}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_with_and_without_cp(ranks, target, family):
    assert ranks.run(2, faults_in_fp32, family, target.device) == [{}, {}]


def errors_of(found, expected):
    names = list(expected.gradients)
    flat = [torch.cat([x.gradients[name].flatten() for name in names]) for x in (found, expected)]
    pairs = (found.logits, expected.logits), flat
    return torch.stack([(x - wanted).norm() / wanted.norm() for x, wanted in pairs]).cpu()


def errors_in_bf16(place, family, device):
    """Of the logits and the gradients: under CP, and on one rank with transformers' own SDPA."""
    model, eager, documents = models(family)
    call = moved(picture_calls(eager, documents)["CP pictures"], device)
    ours = results_of(model.to(device, torch.bfloat16), place.group, call)
    stock = tiny_model(type(eager), eager.config, "sdpa").to(device, torch.bfloat16)
    alone = each_alone(stock, moved(documents[:1], device))
    return [errors_of(x, call.expected) for x in (ours, alone)]


@pytest.mark.parametrize("family", ["gemma3", "paligemma", "qwen3_vl"])
def test_bf16_loses_no_more_than_it_does_without_us(ranks, target, family):
    for ours, stock in ranks.run(2, errors_in_bf16, family, target.device):
        print(f"{family}: errors {ours}, and {stock} without us")
        assert (ours < 2 * stock).all() and (stock < 0.1).all()
