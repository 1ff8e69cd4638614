"""A pack that Megatron is asked to cut as a whole row takes the step of each document alone.

That is how `pretrain_gpt.py --dataloader-inter-document-masking` asks for it.
"""

import copy
from unittest import SkipTest

import torch
from megatron.core import __version__, utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams

from te_cp_attention.integrations.megatron import SwitchError, disable, enable, layer_spec
from tests.integrations.megatron_core import layout_checks
from tests.integrations.megatron_core.layout_checks import EXPERTS, LATENT, RECOMPUTE
from tests.support.megatron_core import packs
from tests.support.megatron_core.layers import close, raises
from tests.support.megatron_core.packs import config_for, documents_of, model_for
from tests.support.megatron_core.steps import gpt, small_config

# Zigzag could cut each document of the first, and none of the second.
EVEN, ODD = [8, 40, 16], [3, 37, 1, 9, 14]


def _loaded(documents):
    """As Megatron's GPTDataset gives it, with no padded offsets."""
    return packs.as_loaded(documents) | {"cu_seqlens_padded": None}


def _params(batch):
    offsets, longest = batch["cu_seqlens"].squeeze(0), int(batch["max_seqlen"])
    return PackedSeqParams("thd", offsets, offsets, None, None, longest, longest)


def _as_the_script_does(documents, chunk=None):
    batch = _loaded(documents)
    if chunk is None or chunk.pre_process or chunk.post_process:
        batch = packs.cut_dense(batch, use_per_sequence_balancing=True)
    return batch, _params(batch)


def _without_its_offsets(documents, _=None):
    """As a script may do on any release."""
    batch = _loaded(documents)
    return packs.cut_dense(packs.joined(documents)[0]), _params(batch)


def _assert_matches(expected, config, cut=_as_the_script_does, lengths=(EVEN, ODD), **block):
    if cut is _as_the_script_does:  # All ranks must skip an older release, and before any message.
        cut(documents_of(EVEN))
    disable()
    enable(block)
    found = packs.step(model_for(config), [documents_of(each) for each in lengths], cut)
    layout_checks._assert_close(found, expected)


def check_every_layout_with_middle_stages_and_recompute():
    expected = packs.on_each_document(config_for(), [EVEN, ODD])
    for block in {}, {"layout": "balanced"}, {"layout": "contiguous"}:
        _assert_matches(expected, config_for(cp=2, pp=2, vpp=2, **RECOMPUTE), **block)


def check_windows_and_multi_token_prediction_on_four_ranks():
    fields = {"num_layers": 2, "mtp_num_layers": 1, "mtp_loss_scaling_factor": 1.0}
    fields |= {"window_size": (5, 0), "window_attn_skip_freq": 2}
    with layout_checks.multi_token_prediction_without_te():
        expected = packs.on_each_document(config_for(**fields), [EVEN, ODD])
        _assert_matches(expected, config_for(cp=4, **fields), layout="zigzag")


def check_latent_attention_and_experts():
    fields = {"rope_type": "yarn", "moe_router_load_balancing_type": "none"}
    fields |= {name: x for name, x in EXPERTS.items() if name not in LATENT}
    full = [[*each, packs.TOTAL - sum(each)] for each in ([3, 37, 1], [8, 40])]
    with layout_checks.experts_without_te():
        expected = layout_checks._latent_step_on_each_document(full, **fields)
        _assert_matches(expected, config_for(cp=2, **LATENT, **fields), lengths=full)


def check_every_entry_is_cut_alike():
    for block, lengths in ({}, EVEN), ({}, ODD), ({"layout": "balanced"}, ODD):
        disable()
        enable(block)
        gpt(small_config(cp=2, num_layers=1))
        batch = _loaded(documents_of(lengths))
        batch = packs.cut_dense(batch | {"own": batch["tokens"]}, use_per_sequence_balancing=True)
        assert torch.equal(batch["own"], batch["tokens"])


def check_a_row_that_was_cut_without_its_offsets():
    expected = packs.on_each_document(config_for(num_layers=1), [EVEN, ODD])
    _assert_matches(expected, config_for(cp=2, num_layers=1), _without_its_offsets)
    stage = gpt(small_config(cp=2, pp=2))
    with raises(SwitchError, "as a whole row.*other pipeline stages cannot know"):
        packs.call(stage, *_without_its_offsets(documents_of(EVEN)))


def check_a_copy_of_such_a_row_is_recognized():
    def moved(documents, _):
        batch, params = _without_its_offsets(documents)
        return copy.deepcopy(batch), params

    expected = packs.on_each_document(config_for(num_layers=1), [EVEN, ODD])
    _assert_matches(expected, config_for(cp=2, num_layers=1), moved)


def check_offsets_in_a_reused_buffer_describe_the_new_batch():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1, init_method_std=0.3))
    by_document, params = packs.cut_by_us(documents_of(EVEN), layout="zigzag")
    expected = packs.call(model, by_document, params)
    row, reused = _without_its_offsets(documents_of(EVEN))
    packs.call(model, row, reused)
    close(packs.call(model, copy.deepcopy(by_document), reused), expected)

    expected = packs.call(model, *_as_the_script_does(documents_of([64])))
    buffer = torch.zeros(1, 3).int()
    for lengths, offsets in ([3, 61], [0, 3, 64]), ([64], [0, 64, 64]):
        buffer.data.copy_(torch.tensor(offsets))  # as by a broadcast, which raises no version
        batch = _loaded(documents_of(lengths)) | {"cu_seqlens": buffer}
        batch = packs.cut_dense(batch, use_per_sequence_balancing=True)
        found = packs.call(model, batch, _params(batch))
    close(found, expected)


def check_tensors_that_are_cut_apart_from_their_pack_are_refused():
    def cut_loose():
        packs.cut_dense({"teacher_logits": torch.zeros(1, packs.TOTAL, 4)})

    def cut_pack():
        _as_the_script_does(documents_of(EVEN))

    for block in {}, {"layout": "balanced"}:
        disable()
        enable(block)
        gpt(small_config(cp=2, num_layers=1))
        cut_pack()
        for first, second in (cut_pack, cut_loose), (cut_loose, cut_pack):
            first()
            with raises(SwitchError, "64 tokens were cut apart from their pack"):
                second()
        packs.cut_dense({"tokens": torch.zeros(1, packs.TOTAL)})
        cut_loose()  # Beside a dense batch they are cut as it is.


def check_rows_that_were_cut_and_then_joined():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    rows = packs.cut_dense({"tokens": torch.arange(32).view(2, 16)})["tokens"]

    def joined(offsets):
        offsets = torch.tensor(offsets).int()
        params = PackedSeqParams("thd", offsets, offsets, None, None, 16, 16)
        return model(rows.view(1, -1), None, None, packed_seq_params=params)

    close(joined([0, 16, 32]).view(2, 8, -1), model(rows, None, None))
    with raises(SwitchError, r"as a whole row.*\[0, 16\], and the model needs .*\[0, 8, 16, 32\]"):
        joined([0, 8, 16, 32])


def check_without_the_switch_it_is_right_or_refused():
    enable({})
    swapped = gpt(small_config(cp=2, num_layers=1))
    expected = packs.call(swapped, *packs.cut_by_us(documents_of(EVEN), layout="zigzag"))
    disable()
    wrapped = gpt(small_config(cp=2, num_layers=1), layer_spec(get_gpt_layer_local_spec()))
    wrapped.load_state_dict(swapped.state_dict())
    for model in swapped, wrapped:
        close(packs.call(model, *_as_the_script_does(documents_of(EVEN))), expected)
        # Before 0.20, Megatron's RoPE fails first, on lengths that it cannot halve.
        batch, params = _as_the_script_does(documents_of([6, 42, 16]))
        model.position_embedding_type = "rope" if __version__ >= "0.20" else "none"
        with raises(SwitchError, "inter-document-masking, but only a GPTModel .* the switch"):
            packs.call(model, batch, params)


def check_what_cannot_follow_is_refused():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    batch, params = _as_the_script_does(documents_of(ODD))
    with raises(SwitchError, "cut as a pack of documents, and the model got no offsets"):
        packs.call(model, batch, None)
    with raises(SwitchError, "input_ids are not the tokens that were cut"):
        packs.call(model, batch | {"tokens": batch["tokens"].flip(1)}, params)
    with raises(SwitchError, "_apply_rotary_pos_emb_thd was called, which assumes zigzag"):
        x, table = torch.zeros(32, 1, 8), torch.zeros(64, 1, 1, 8)
        rope_utils._apply_rotary_pos_emb_thd(x, params.cu_seqlens_q, table)
    with raises(ValueError, "attention_mask.*--no-create-attention-mask-in-dataloader"):
        rows = {"attention_mask": torch.zeros(2, 1, 32, 32).bool()}
        packs.cut_dense(_loaded(documents_of(ODD)) | rows, use_per_sequence_balancing=True)
    other = gpt(small_config(cp=2, num_layers=1))
    other.config.experimental_attention_variant = "gated_delta_net"
    with raises(SwitchError, "inter-document-masking, but experimental_attention_variant="):
        packs.call(other, batch, params)
    with raises(ValueError, "zigzag layout over 2 ranks needs a multiple of 4"):
        model.position_embedding_type = "none"
        packs.call(model, *copy.deepcopy((batch, params)))  # Nothing shows who cut these.


def check_a_contiguous_cut_is_not_taken_for_zigzag():
    enable({})
    model = gpt(small_config(cp=2, num_layers=1))
    batch = packs.cut_dense(_loaded(documents_of(EVEN)), use_contiguous_cp=True)
    for params in None, _params(batch):
        with raises(SwitchError, "the batch was cut contiguously"):
            packs.call(model, batch, params)


def check_several_rows_in_a_microbatch():
    if not hasattr(utils, "flatten_batch_for_packed_sequences"):
        raise SkipTest("this release takes one pack to a microbatch")
    rows = [[8, 24], [3, 20, 9]]

    def cut(documents, _):
        whole = {key: x.view(2, -1) for key, x in packs.joined(documents)[0].items()}
        offsets = torch.tensor([[0, 8, 32, 32], [0, 3, 23, 32]]).int()
        whole |= {"cu_seqlens": offsets, "max_seqlen": torch.tensor([24, 20])}
        batch = utils.flatten_batch_for_packed_sequences(whole)
        batch = packs.cut_dense(batch, use_per_sequence_balancing=True)
        return batch, _params(batch)

    lengths = [rows[0] + rows[1]]
    expected = packs.on_each_document(config_for(num_layers=1), lengths)
    _assert_matches(expected, config_for(cp=2, num_layers=1), cut, lengths)
    stage = gpt(small_config(cp=2, pp=2))
    if not stage.pre_process:
        stage.set_input_tensor(torch.zeros(16, 2, 32))
        with raises(ValueError, "received a pack as 2 rows.*--micro-batch-size 1"):
            packs.call(stage, *cut(documents_of(lengths[0]), stage))
