"""A batch that carries a `Mask` takes stock Megatron's step on each of its sequences alone."""

import pickle
from functools import partial

import pytest

from te_cp_attention import Mask, tree_position_ids
from te_cp_attention.integrations.megatron import SwitchError, disable, enable, shard_masked_batch
from tests.support.megatron_core import packs
from tests.support.megatron_core.packs import config_for, documents_of, model_for
from tests.support.patterns import paths_of

RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}
NODES = [17, 6, 5, 9, 4, 11, 7, 5], [-1, 0, 1, 1, 0, -1, 5, 5]


def _tree():
    return documents_of([packs.TOTAL])[0] | {"position_ids": tree_position_ids(*NODES)[None]}


def _each_node_after_its_ancestors(tree):
    for length, path in zip(NODES[0], paths_of(*NODES), strict=True):
        sequence = {key: x[:, path] for key, x in tree.items()}
        sequence["loss_mask"][:, :-length] = 0
        yield sequence


def _step(config, batch, mask, layout, carried=lambda x: x):
    disable()
    enable({"layout": layout})

    def cut(whole, _):
        return carried(shard_masked_batch(whole, mask, *packs.place(), layout=layout))

    return packs.step(model_for(config), [batch] * 2, cut)


def _assert_matches(sequences, fields, sizes, *how):
    expected = packs.step(model_for(config_for(**fields)), sequences * 2, lambda x, _: (x, None))
    errors = packs.errors(_step(config_for(**sizes, **fields), *how), expected)
    assert all(error < 1e-4 for error in errors.values()), errors


def _assert_tree_matches(sizes, mask, *how, **fields):
    sequences = list(_each_node_after_its_ancestors(_tree()))
    _assert_matches(sequences, fields, sizes, _tree(), mask, *how)


def check_a_tree_reaches_middle_stages_and_recompute():
    sizes = {"cp": 2, "pp": 2, "vpp": 2, **RECOMPUTE}
    _assert_tree_matches(sizes, Mask.tree(*NODES), "balanced")


def check_a_tree_without_cp_from_a_loaders_worker():
    def pickled(x):
        return pickle.loads(pickle.dumps(x))

    _assert_tree_matches({}, Mask.tree(*NODES), "balanced", pickled, num_layers=1)


def check_each_layer_gets_the_tree_of_its_window():
    fields = {"num_layers": 2, "window_size": (8, 0), "window_attn_skip_freq": 2}
    _assert_tree_matches({"cp": 4}, partial(Mask.tree, *NODES), "contiguous", **fields)


def check_chunks_in_zigzag():
    """RoPE is relative, so a chunk is a sequence of its own."""
    batch, offsets = packs.joined(documents_of([40, 24]))
    cuts = [(0, 16), (16, 32), (32, 40), (40, 56), (56, 64)]
    chunks = [{key: x[:, slice(*cut)] for key, x in batch.items()} for cut in cuts]
    mask = Mask.documents(offsets, chunk=16)
    _assert_matches(chunks, {"num_layers": 2}, {"cp": 2, "pp": 2}, batch, mask, "zigzag")


def check_what_would_lose_the_mask_or_the_positions_is_refused():
    tree, mask, small = _tree(), Mask.tree(*NODES), {"num_layers": 1, "cp": 2}
    with pytest.raises(SwitchError, match="needs the switch"):
        shard_masked_batch(tree, mask, 2, 0)
    with pytest.raises(SwitchError, match="RoPE would not read"):
        _step(config_for(**small), tree, mask, "zigzag")
    with pytest.raises(ValueError, match="tree_position_ids"):
        _step(config_for(**small), tree | {"position_ids": None}, mask, "balanced")
    with pytest.raises(ValueError, match=r"window_size=\(8, 0\).*one Mask for all"):
        _step(config_for(**small, window_size=(8, 0)), tree, mask, "balanced")

    def by_window(window_size):
        return Mask.documents([0, packs.TOTAL]) if window_size else mask

    with pytest.raises(ValueError, match="other documents"):
        _step(config_for(**small, window_size=(8, 0)), tree, by_window, "balanced")
    chunks = model_for(config_for(**small))
    chunks[0].config.mtp_num_layers = 1  # Only the field is read before the refusal.
    batch, params = shard_masked_batch(tree, mask, *packs.place(), layout="balanced")
    with pytest.raises(SwitchError, match="mtp_num_layers=1"):
        packs.call(chunks[0], batch, params)
