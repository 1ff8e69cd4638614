"""`shard_packed_batch` pads, slices and describes a pack."""

import torch

from te_cp_attention.integrations.megatron import shard_packed_batch
from tests.megatron_core.support import raises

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


def check_padding_can_suit_sequence_parallelism():
    _, params = shard_packed_batch({"tokens": TOKENS}, [0, 3, 8], 2, 0, multiple=2)
    assert params.cu_seqlens_q_padded.tolist() == [0, 8, 16]


def check_a_bad_pack_is_refused():
    for pattern, offsets, options in [
        (r"batch\['tokens'\] has shape \[1, 8\]", [0, 4], {}),
        ("must be integers", [0.0, 8.0], {}),
        ("pad_to=8 is less than the 12", [0, 3, 8], {"pad_to": 8}),
        ("multiple of", [0, 8], {"pad_to": 10}),
        ("multiple of", [0, 8], {"pad_to": 12, "multiple": 4, "cu_seqlens_padded": [0, 8]}),
        ("at least its own length", [0, 5, 8], {"cu_seqlens_padded": [0, 4, 8]}),
    ]:
        with raises(ValueError, pattern):
            shard_packed_batch({"tokens": TOKENS}, offsets, 2, 0, **options)
