"""`swap_attention` changes no layout, so the block's must be the model's own."""

import pytest

from te_cp_attention.config import ConfigError
from te_cp_attention.integrations.transformer_engine import swap_attention
from tests.integrations.test_te_models import stand_in_model
from tests.support.te_stand_in import installed_as_te


def test_the_balanced_layout_is_refused():
    with installed_as_te(), pytest.raises(ConfigError, match=r"balanced.*assumes zigzag"):
        swap_attention(stand_in_model(), {"layout": "balanced"})


def test_dealing_is_refused():
    with (
        installed_as_te(),
        pytest.raises(ConfigError, match=r"balance_microbatches.*no whole step"),
    ):
        swap_attention(stand_in_model(), {"balance_microbatches": True})


def binds_only_its_own_layout(place):
    with installed_as_te():
        model = stand_in_model()
        swap_attention(model, {"layout": "contiguous"})
    layer = model[0].core_attention
    with pytest.raises(ConfigError, match=r"layout is contiguous.*Pass 'no_load_balance'"):
        layer.set_context_parallel_group(place.group, [0, 1], None, "p2p")
    layer.set_context_parallel_group(place.group, [0, 1], None, "p2p", "no_load_balance")
    return layer.cp_group is place.group


def test_another_layout_must_match_the_models(ranks):
    assert ranks.run(2, binds_only_its_own_layout) == [True] * 2
