"""The training script of the manual gives the gradients of one process without this package."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.snippets import run_snippet


def trains(place):
    names = run_snippet("attend.md", "train_step")
    gradients = {n: x.grad.full_tensor().cpu() for n, x in names["model"].named_parameters()}
    torch.manual_seed(0)
    return names["packs"], gradients, dict(names["Model"]().named_children())


def losses_of(document, embed, position, qkv, head):
    x = embed(document) + position(torch.arange(len(document)))
    q, k, v = qkv(x).view(-1, 3, 4, 16).permute(1, 2, 0, 3)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)
    return F.cross_entropy(head(x + out.flatten(1))[:-1], document[1:], reduction="none")


def test_its_gradients_are_those_of_the_mean_loss_over_the_step(ranks, target):
    if torch.cuda.is_available() and target.device != "cuda":
        pytest.skip("The script would take the GPU, but these ranks are on the CPU.")
    (first, gradients, layers), _, (second, _, _), _ = ranks.run(4, trains)
    documents = [x for tokens, ends in first + second for x in tokens.tensor_split(ends[1:-1])]
    torch.cat([losses_of(document, **layers) for document in documents]).mean().backward()
    expected = {name: x.grad for name, x in torch.nn.ModuleDict(layers).named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-4)
