"""`shard_packed_batch` pads, slices and describes a pack."""

import itertools

import numpy as np
import torch
from megatron.core.models.gpt import GPTModel

from te_cp_attention import unshard
from te_cp_attention.integrations.megatron import shard_packed_batch
from tests.support.megatron_core.layers import make_config, raises

TOKENS = torch.arange(1, 9)[None]


def check_documents_are_padded_then_cut_in_zigzag():
    batch = {"tokens": TOKENS, "attention_mask": None}
    parts = [shard_packed_batch(batch, [0, 3, 8], 2, rank) for rank in (0, 1)]
    tokens = [part["tokens"][0].tolist() for part, _ in parts]
    assert tokens == [[1, 0, 4, 5, 0, 0], [2, 3, 6, 7, 8, 0]]
    for part, params in parts:
        assert torch.equal(part["loss_mask"] > 0, part["tokens"] > 0)
        assert part["attention_mask"] is None
        assert (params.qkv_format, params.max_seqlen_q) == ("thd", 8)
        assert params.te_cp_pack.cu_seqlens.tolist() == [0, 3, 8]
        # Multi-token prediction finds each document in storage by this field.
        assert params.cu_seqlens_q.tolist() == params.cu_seqlens_kv.tolist() == [0, 4, 12]
        assert params.cu_seqlens_q_padded.tolist() == [0, 4, 12]
    assert batch.keys() == {"tokens", "attention_mask"}


def check_given_padding_is_kept_and_masked():
    batch = {"tokens": TOKENS, "loss_mask": torch.tensor([[0.0, 1, 1, 1, 1, 1, 1, 1]])}
    part, params = shard_packed_batch(
        batch, [[0, 3, 5]], 2, 0, cu_seqlens_padded=[0, 4, 8], pad_to=12, layout="contiguous"
    )
    assert part["tokens"].tolist() == [[1, 2, 3, 4, 5, 6]]
    assert part["loss_mask"].tolist() == [[0, 1, 1, 0, 1, 1]]
    assert params.cu_seqlens_q_padded.tolist() == [0, 4, 12]


def check_padding_is_marked_in_every_entry_whoever_added_it():
    def whole(tokens):
        ones = torch.ones(1, tokens, dtype=torch.long)
        batch = dict.fromkeys(("tokens", "labels", "attention_mask", "segments"), ones)
        return batch | {"padding_mask": ones == 0, "mtp_input_mask": ones == 1}

    expected = {"labels": -100, "padding_mask": 1, "mtp_input_mask": 0, "segments": -1}
    for layout, stored in itertools.product(("zigzag", "balanced"), (None, [0, 4, 8])):
        how = {"layout": layout, "pad_to": 16, "pad_values": {"segments": -1}}
        batch = whole(8 if stored else 5)
        parts = [
            shard_packed_batch(batch, [0, 3, 5], 2, rank, cu_seqlens_padded=stored, **how)[0]
            for rank in (0, 1)
        ]
        found = {key: torch.cat([part[key][0] for part in parts]) for key in parts[0]}
        is_real = found["loss_mask"] > 0
        assert is_real.sum() == 5
        for key, mark in (expected | ({} if stored else {"attention_mask": 0})).items():
            assert (found[key][~is_real] == mark).all(), key
            assert (found[key][is_real] == batch[key][0, 0]).all(), key
        assert not batch["padding_mask"].any()


def check_padding_can_suit_sequence_parallelism():
    _, params = shard_packed_batch({"tokens": TOKENS}, [0, 3, 8], 2, 0, multiple=2)
    assert params.cu_seqlens_q_padded.tolist() == [0, 8, 16]


def check_gpt_refuses_the_contiguous_layout_as_the_manual_says():
    config = make_config(context_parallel_size=2, attention_cp_layout="contiguous")
    with raises(ValueError, "GPTModel does not support contiguous"):
        GPTModel(config, None, 64, 64)


def _as_lists(part, params, entries=None):
    offsets = params.te_cp_pack.cu_seqlens, params.cu_seqlens_q_padded
    assert {x.dtype for x in offsets} == {torch.int32}
    totals = [x.tolist() for x in offsets]
    filled = [x + x[-1:] * ((entries or 0) - len(x)) for x in totals]
    return {name: x.tolist() for name, x in part.items()}, filled, params.max_seqlen_q


def check_offsets_filled_to_a_fixed_count_change_nothing():
    batch = {"tokens": TOKENS}
    packs = [([0, 3, 8], None), ([0, 3, 5], [0, 4, 8])]
    layouts = "zigzag", "contiguous", "balanced"
    for (real, padded), pad_to, layout, rank in itertools.product(
        packs, (None, 16), layouts, (0, 1)
    ):
        options = {"cp_size": 2, "cp_rank": rank, "pad_to": pad_to, "layout": layout}
        plain = shard_packed_batch(batch, real, cu_seqlens_padded=padded, **options)
        for fill in (lambda x: x + x[-1:] * 2, lambda x: [*x, -1, -1], lambda x: [*x, x[-1], -1]):
            given = torch.tensor([fill(real)])
            options["cu_seqlens_padded"] = padded and fill(padded)
            found = shard_packed_batch(batch, given, **options)
            assert _as_lists(*found) == _as_lists(*plain, entries=5)
            assert given.tolist() == [fill(real)]


def check_pad_to_completes_the_last_document_and_not_an_unused_entry():
    batch, offsets = {"tokens": TOKENS[:, :7]}, [0, 4, 7, 7]
    _, params = shard_packed_batch(batch, offsets, 2, 0, cu_seqlens_padded=offsets, pad_to=8)
    assert params.cu_seqlens_q_padded.tolist() == [0, 4, 8, 8]


def check_a_loss_mask_may_have_further_axes():
    batch = {"tokens": TOKENS, "loss_mask": torch.ones(1, 8, 1)}
    part, _ = shard_packed_batch(batch, [0, 3, 5], 1, 0, cu_seqlens_padded=[0, 4, 8])
    assert part["loss_mask"].tolist() == [[[1], [1], [1], [0], [1], [1], [0], [0]]]


def check_numpy_and_tensor_arguments_work_as_plain_ones():
    plain = shard_packed_batch({"tokens": TOKENS}, [0, 3, 8], 2, 1, pad_to=24, multiple=2)
    options = {"pad_to": torch.tensor(24), "multiple": np.int32(2)}
    for offsets in (np.array([0, 3, 8], np.uint8), (0, 3, 8), list(torch.tensor([0, 3, 8]))):
        found = shard_packed_batch({"tokens": TOKENS}, offsets, np.int64(2), np.int8(1), **options)
        assert _as_lists(*found) == _as_lists(*plain)


def check_a_bad_argument_is_refused_by_name_and_value():
    sound = {"batch": {"tokens": TOKENS}, "cu_seqlens": [0, 3, 8], "cp_size": 2, "cp_rank": 0}
    whole = {"cu_seqlens": [0, 8], "cu_seqlens_padded": [0, 8]}
    for pattern, change in [
        (r"^batch=\[.* Pass a dict", {"batch": [TOKENS]}),
        ("^batch={'tokens': None} .* at least the tokens", {"batch": {"tokens": None}}),
        (r"^batch\['tokens'\]=\[1, 2\] .* Pass a tensor", {"batch": {"tokens": [1, 2]}}),
        (r"^batch\['tokens'\]=<Tensor \(1, 8\).* cu_seqlens ends at 4", {"cu_seqlens": [0, 4]}),
        ("cu_seqlens_padded ends at 12", {"cu_seqlens_padded": [0, 4, 12]}),
        (r"^cu_seqlens=\[0.0, 8.0\] .* Pass integer", {"cu_seqlens": [0.0, 8.0]}),
        ("^cu_seqlens=None", {"cu_seqlens": None}),
        ("^cu_seqlens='0,8'", {"cu_seqlens": "0,8"}),
        (r"^cu_seqlens=\[\[0, 8\], \[0\]\]", {"cu_seqlens": [[0, 8], [0]]}),
        (r"^cu_seqlens=\[3, 8\] .* starts at 0", {"cu_seqlens": [3, 8]}),
        (r"^cu_seqlens=\[-1, -1\]", {"cu_seqlens": [-1, -1]}),
        ("^cu_seqlens .* entry 1 is -1", {"cu_seqlens": [0, -1, 8]}),
        ("^cu_seqlens .* entry 3 is 0.* repeat the last total", {"cu_seqlens": [0, 3, 8, 0]}),
        ("^cu_seqlens .* entry 2 is 0", {"cu_seqlens": [0, 3, 0], "cu_seqlens_padded": [0, 8, 8]}),
        ("^cu_seqlens_padded .* entry 2 is 0", {"cu_seqlens_padded": [0, 8, 0]}),
        (r"^cu_seqlens_padded=\[0.5\]", {"cu_seqlens_padded": [0.5]}),
        (r"^cu_seqlens_padded=\[0, 8\] .* as many entries", {"cu_seqlens_padded": [0, 8]}),
        (r"^cu_seqlens_padded=\[0, 2, 8\] .* its own length", {"cu_seqlens_padded": [0, 2, 8]}),
        # In 32 bits, the first two would pass for sound offsets.
        (r"^cu_seqlens=\[0, 4294967304\] .* up to 1073741824", {"cu_seqlens": [0, 2**32 + 8]}),
        ("^cu_seqlens_padded=.* up to 1073741824", {"cu_seqlens_padded": [0, 4, 2**32 + 8]}),
        ("^cu_seqlens=.* up to 1073741824", {"cu_seqlens": [0, 2**70]}),
        ("^multiple=536870912 .* exceeds 1073741824", {"multiple": 2**29}),
        ("^pad_to=4294967296 .* to 1073741824", {"pad_to": 2**32}),
        ("^cp_size=0 ", whole | {"cp_size": 0}),
        ("^cp_size='2' ", {"cp_size": "2"}),
        ("^cp_rank=2 .* from 0 to 1", {"cp_rank": 2}),
        ("^multiple=0 ", whole | {"multiple": 0}),
        ("^layout='zig-zag' .* Did you mean 'zigzag'", {"layout": "zig-zag"}),
        ("^pad_values={'lables': 0} .* tensors only", {"pad_values": {"lables": 0}}),
        (r"^pad_values\['tokens'\]='x'", {"pad_values": {"tokens": "x"}}),
        (r"^pad_values\['labels'\]=-100 .*uint8", {"batch": {"labels": TOKENS.byte()}}),
        ("^pad_to=16.0 .* an integer", {"pad_to": 16.0}),
        ("^pad_to=8 .* at least the 12 tokens", {"pad_to": 8}),
        ("^pad_to=14 .* multiple = 4 ", {"pad_to": 14}),
        (r"^pad_to=9 .* of cp_size \* multiple = 2 ", {"pad_to": 9, "layout": "balanced"}),
        ("^pad_to=12 .* multiple = 16 ", whole | {"pad_to": 12, "multiple": 4}),
        ("^pad_to=None .* multiple = 12 ", whole | {"multiple": 3}),
    ]:
        with raises(ValueError, pattern):
            shard_packed_batch(**sound | change)


def check_the_balanced_layout_pads_only_the_packs_end():
    batch = {"tokens": torch.arange(1, 12)[None]}
    parts = [shard_packed_batch(batch, [0, 1, 6, 11], 2, r, layout="balanced") for r in (0, 1)]
    rejoined = unshard(
        [part["tokens"][0] for part, _ in parts], cu_seqlens_padded=[0, 1, 6, 12], layout="balanced"
    )
    assert rejoined.tolist() == [*range(1, 12), 0]
    for part, params in parts:
        assert torch.equal(part["loss_mask"] > 0, part["tokens"] > 0)
        assert params.te_cp_pack.cu_seqlens.tolist() == [0, 1, 6, 11]
        assert (params.cu_seqlens_q_padded.tolist(), params.max_seqlen_q) == ([0, 1, 6, 12], 6)
    _, params = shard_packed_batch(batch, [0, 1, 6, 11], 2, 0, multiple=4, layout="balanced")
    assert params.cu_seqlens_q_padded.tolist() == [0, 1, 6, 16]
