"""Every feature gives a branch of a tree what its path alone would get."""

import random

import pytest
import torch

from te_cp_attention import Layout, Mask, attend
from tests.support import oracle
from tests.support.cases import COMM_TYPES, Target
from tests.support.flash.pretend_gpu import pretend_gpu
from tests.support.flash.stand_in_kernels import Build
from tests.support.patterns import paths_of, random_nodes
from tests.support.tasks import group_for, with_gradients
from tests.support.threads import Threads

HEADS = 4
FEATURES = "slopes of trees", "hidden", "sinks", "softcap", "window"


def inputs_for(nodes, features, target):
    generator, tokens = torch.Generator().manual_seed(0), sum(nodes[0])
    shapes = dict.fromkeys(("q", "k", "v", "dout"), (1, tokens, HEADS, target.dim))
    shapes |= {"dlse": (1, tokens, HEADS)} | ({"sinks": (HEADS,)} if "sinks" in features else {})
    x = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    trees = nodes[1].count(-1) if "slopes of trees" in features else 1
    slopes = torch.rand(trees, HEADS, generator=generator) / target.stretch
    hidden = (torch.rand(tokens, tokens, generator=generator) < 0.3).fill_diagonal_(False)
    hidden = hidden.to(target.device) if "hidden" in features else None
    x = {name: t.to(target.device, target.dtype) for name, t in x.items()}
    return x, slopes.to(target.device), hidden


def path_by_path(nodes, features, target):
    """Each node's rows, from its path as one causal sequence."""
    x, slopes, hidden = inputs_for(nodes, features, target)
    tree_of, roots = [], 0
    for parent in nodes[1]:
        tree_of.append(roots if parent < 0 else tree_of[parent])
        roots += parent < 0
    softcap, greatest = 3.0 * ("softcap" in features), []

    def function(q, k, v, sinks=None):
        outs, lses = [], []
        for path, length, tree in zip(paths_of(*nodes), nodes[0], tree_of, strict=True):
            if not length:
                continue
            place = torch.arange(len(path), device=target.device)
            back = place[-length:, None] - place
            seen = (back >= 0) & (back <= (5 if "window" in features else len(path)))
            seen = seen if hidden is None else seen & ~hidden[path[-length:]][:, path]
            alibi = -slopes[tree % len(slopes), :, None, None].double() * back
            rows, options = q[:, path[-length:]], {"post": alibi, "softcap": softcap}
            scores = oracle.scores_of(rows, k[:, path], seen, **options)
            out, _ = oracle.attention(rows, k[:, path], v[:, path], seen, sinks=sinks, **options)
            outs.append(out)
            lses.append(oracle.log_sum_exp(scores, sinks))
            greatest.append(scores.detach().amax((0, 2, 3)))
        return torch.cat(outs, 1), torch.cat(lses, 1)

    found = with_gradients(function, {name: t.double() for name, t in x.items()})
    return found, torch.stack(greatest).amax(0).cpu()


def on_rank(place, nodes, features, target, layout, comm_type):
    x, slopes, hidden = inputs_for(nodes, features, target)
    mask = Mask.tree(*nodes, window_size=(5, 0) if "window" in features else None)
    layout = getattr(Layout, layout)(mask, place.size)
    rows, greatest = layout.indices(place.rank), []

    def function(**leaves):
        out, lse, *rest = attend(
            **leaves,
            mask=mask,
            group=group_for(place, comm_type),
            layout=layout,
            cp_comm_type=comm_type,
            alibi_slopes=slopes,
            hidden=None if hidden is None else hidden[rows],
            softcap=3.0 * ("softcap" in features),
            return_lse=True,
            return_max_logit="hidden" in features,  # Kernels with ALiBi of their own have neither.
            link_gb_per_s=350,
            backend=target.backend,
        )
        greatest.extend(each.double().cpu() for each in rest)
        return out, lse

    own = {name: t if name == "sinks" else t[:, rows] for name, t in x.items()}
    return rows, with_gradients(function, own), greatest


def assert_right(results, nodes, features, target):
    held, parts, greatest = zip(*results, strict=True)
    wanted, wanted_greatest = path_by_path(nodes, features, target)
    allowed = max(2 * torch.finfo(target.dtype).eps, 1e-5)
    for name, right in wanted.items():
        each = [part[name] for part in parts]
        found = sum(each) if name == "sinks" else torch.cat(each, 1)[:, torch.cat(held).argsort()]
        assert (found - right).norm() <= allowed * right.norm().clamp(min=1), name
    for found in greatest[0]:
        torch.testing.assert_close(found, wanted_greatest, atol=4 * allowed, rtol=4 * allowed)


@pytest.mark.parametrize("comm_type", COMM_TYPES)
def test_alibi_counts_along_the_path_on_real_ranks(ranks, target, comm_type):
    """The nodes of the first two trees are mixed."""
    lengths = [target.stretch * n for n in (10, 9, 7, 11, 5, 8, 6, 8)]
    case = (lengths, [-1, -1, 0, 1, 0, 2, -1, 6]), ["slopes of trees"], target
    assert_right(ranks.run(4, on_rank, *case, "balanced", comm_type), *case)


def test_random_trees_with_random_features(threads, target, request):
    for seed in range(request.config.getoption("--trials")):
        print("seed", seed)
        rng = random.Random(seed)
        size = rng.choice([1, 2, 4])
        nodes = random_nodes(rng, 2 * size * rng.randint(1, 9 * target.stretch))
        case = nodes, [name for name in FEATURES if rng.random() < 0.4], target
        how = rng.choice(["zigzag", "contiguous", "balanced"]), rng.choice(COMM_TYPES)
        assert_right(threads.run(size, on_rank, *case, *how), *case)


def on_flash_attn(place, *arguments):
    with pretend_gpu("generated", Build(2, "2.8.3")):
        return on_rank(place, *arguments)


@pytest.mark.cpu
@pytest.mark.parametrize("parents", [[-1, 0, -1], [-1, 0, 0]], ids=["chains", "a fork"])
def test_a_kernel_with_its_own_alibi_is_exact_or_refused(ranks, parents):
    """flash-attn's stand-in measures from a call's diagonal, which a fork's ancestors are off."""
    case = ([8, 12, 12], parents), ["slopes of trees"], Target("cpu", "flash", torch.float16)
    if parents.count(0) == 1:
        assert_right(ranks.run(2, on_flash_attn, *case, "zigzag", "a2a"), *case)
        return
    with pytest.raises(ValueError, match="ALiBi's distance"):
        Threads().run(1, on_flash_attn, *case, "zigzag", "auto")


def test_neighbouring_rows_of_two_trees_keep_their_own_slopes():
    """Tokens 2 and 3 see tokens 0 and 1, which is one diagonal."""
    x, slopes = torch.randn(3, 4, 1, 8), torch.tensor([[0.1], [2.0]])
    mask = Mask.tree([1] * 4, [-1, -1, 0, 1], window_size=(1, 0))
    out = attend(*x, mask, alibi_slopes=slopes)
    for tree in 0, 1:
        alone = attend(*x[:, tree::2], Mask.documents([0, 2]), alibi_slopes=slopes[tree])
        torch.testing.assert_close(out[tree::2], alone)
