"""Each marker of documents counts, beside any other, and no argument of a call is dropped."""

import numpy as np
import pytest
import torch

from te_cp_attention import Mask, gather, shard
from te_cp_attention.integrations.transformers import set_context_parallel_group, shift_labels
from te_cp_attention.integrations.transformers.shards import shards_of
from te_cp_attention.integrations.transformers.trainers.calls import WholeBatchModel
from tests.support.hugging_face import refused, small_model

IDS = torch.randint(2, 50, (2, 16), generator=torch.Generator().manual_seed(0))
NUMBERS = torch.tensor([[1] * 4 + [2] * 8 + [3] * 4, [1] * 8 + [2] * 8])
PADDED = torch.tensor(
    [[1] * 3 + [2] * 7 + [0] * 2 + [3] * 4, [0] * 3 + [1] * 6 + [2] * 5 + [0] * 2]
)
OFFSETS, RUN_ON = [0, 4, 12, 16, 24, 32], torch.arange(16)[None]
RESTARTING = torch.stack([torch.cat([*map(torch.arange, x)]) for x in ((4, 12), (16,))])


def square(numbers):
    return ((numbers[:, :, None] == numbers[:, None]) & (numbers[:, None] > 0)).tril()[:, None]


def additive(numbers):
    return ~square(numbers) * torch.finfo(torch.float32).min


# The markers, with positions that run on unless they say otherwise, and the documents they mean.
MARKED = {
    "seq_idx": ({"seq_idx": NUMBERS.int() - 1}, NUMBERS),
    "offsets": ({"cu_seq_lens_q": torch.tensor(OFFSETS), "max_length_q": 8}, NUMBERS),
    "offsets in a list": ({"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": (*OFFSETS, 32)}, NUMBERS),
    "the keys' offsets": ({"cu_seq_lens_k": np.array(OFFSETS)}, NUMBERS),
    "a numbered mask": ({"attention_mask": PADDED}, PADDED),
    "a numbered mask of floats": ({"attention_mask": PADDED.float()}, PADDED),
    "positions that jump": ({"seq_idx": NUMBERS, "position_ids": RUN_ON + 9 * NUMBERS}, NUMBERS),
    "each marks another": (
        {
            "position_ids": RESTARTING,
            "seq_idx": (NUMBERS == 3).long(),
            "cu_seq_lens_q": [0, 24, 32],
            "attention_mask": torch.ones_like(IDS),
        },
        NUMBERS,
    ),
    "a boolean square": ({"attention_mask": square(PADDED)}, PADDED),
    "an additive square": ({"attention_mask": additive(NUMBERS), "seq_idx": NUMBERS}, NUMBERS),
}


def moved(inputs, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def in_own_loop(model, inputs, group, layout, names, offsets=None):
    set_context_parallel_group(model, group, layout=layout)
    how = {"seq_dim": 1, "layout": layout, "cu_seqlens_padded": offsets}
    own = {x: shard(inputs[x], 2, group.rank(), **how) for x in names if x in inputs}
    logits = gather(model(**inputs | own).logits, group, **how)
    set_context_parallel_group(model, None)
    return logits


def in_trainer(model, inputs, group, layout=None):
    whole = WholeBatchModel(model, group, layout, wants_logits=True)
    try:
        return whole(**inputs)
    finally:
        whole.release()


def models(device, family="gpt2"):
    """GPT-2's positions are learned, so any that were counted anew would show."""
    return [small_model(family, each).to(device).eval() for each in ("te_cp", "eager")]


@torch.no_grad()
def markers_count(place, device):
    (model, eager), tokens = models(device), ("input_ids", "position_ids")
    for name, (markers, numbers) in MARKED.items():
        inputs = moved({"input_ids": IDS, "position_ids": RUN_ON} | markers, device)
        mask, real = additive(numbers).to(device), numbers.to(device) > 0
        expected = eager(**{x: inputs[x] for x in tokens}, attention_mask=mask).logits[real]
        found = {"no CP": model(**inputs).logits}
        for layout in "balanced", "zigzag":
            found[layout] = in_trainer(model, inputs, place.group, layout).logits
        if "square" not in name:
            for names in tokens, (*tokens, "seq_idx", "attention_mask"):
                found[names] = in_own_loop(model, inputs, place.group, "zigzag", names)
            hidden = model.transformer.forward(**inputs).last_hidden_state
            found["the decoder's forward"] = model.lm_head(hidden)
        for how, logits in found.items():
            assert torch.allclose(logits[real], expected, atol=5e-4, rtol=1e-4), (name, how)


def test_each_marker_parts_documents_with_and_without_cp(ranks, target):
    ranks.run(2, markers_count, target.device)


@torch.no_grad()
def cuts_by_documents(place, device):
    model, eager = models(device)
    inputs = moved({"input_ids": IDS[:1], "position_ids": RUN_ON}, device)
    expected = eager(**inputs, attention_mask=additive(NUMBERS[:1]).to(device)).logits
    marked = inputs | {"cu_seq_lens_q": OFFSETS[:4]}
    for layout in "zigzag", "balanced":
        found = in_own_loop(model, marked, place.group, layout, list(inputs), OFFSETS[:4])
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


def test_positions_may_run_on_through_a_pack_that_is_cut_by_documents(ranks, target):
    ranks.run(2, cuts_by_documents, target.device)


HOLE = torch.ones_like(IDS).index_fill(1, torch.tensor([5]), 0)
REFUSED = [
    ("seq_idx=<Tensor", {"seq_idx": NUMBERS[:, :5]}),
    ("seq_idx='a'", {"seq_idx": "a"}),
    ("cu_seq_lens_q=.* Pass one row", {"cu_seq_lens_q": [0.0, 32.0]}),
    ("cu_seq_lens_q=.* Pass one row", {"cu_seq_lens_q": [[0, 16], [0]]}),
    ("cu_seq_lens_q=.* must rise", {"cu_seq_lens_q": [0, 9, 4, 32]}),
    ("cu_seq_lens_k=.* must rise", {"cu_seq_lens_k": [0, 40]}),
    ("last document ends at token 32", {"cu_seq_lens_q": [0, 4, 16]}),
    ("cu_seq_lens_k=.* differ", {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": [0, 32]}),
    ("attention_mask holds negative", {"attention_mask": (PADDED == 0) * -1e4}),
    ("attention_mask holds .* fractions", {"attention_mask": NUMBERS / 2}),
    ("one goes on after another", {"attention_mask": 1 + NUMBERS % 2}),
    ("no padding inside a document", {"attention_mask": HOLE}),
    ("attention_mask", {"attention_mask": NUMBERS.tolist()}),
    ("attention_mask", {"attention_mask": square(NUMBERS)[:, 0]}),
    ("attention_mask", {"attention_mask": square(NUMBERS).triu(-2)}),
    ("attention_mask", {"attention_mask": square(NUMBERS).float()}),
    ("attention_mask", {"attention_mask": ~square(NUMBERS)}),
    ("attention_mask", {"attention_mask": square(1 + NUMBERS % 2)}),
    ("attention_mask", {"attention_mask": additive(NUMBERS).clamp(min=-5)}),
    ("attention_mask", {"attention_mask": square(NUMBERS > 0), "position_ids": RESTARTING}),
    ("^mask=.* would be ignored", {"mask": Mask.tree([4, 6, 6], [-1, 0, 0])}),
    ("seq_lengths=.* would be ignored", {"seq_lengths": [[4, 8, 4], [8, 8]]}),
    ("document_ids=.* would be ignored", {"document_ids": NUMBERS}),
]


def bad_markers_are_refused(place, device):
    """StableLM's layers hand no keyword argument to attention."""
    model = small_model("stablelm", head_dim=8).to(device)
    plain = {"input_ids": IDS, "position_ids": RUN_ON}
    for words, markers in REFUSED:
        inputs = moved(plain | markers, device)
        with refused(words):
            model(**inputs)
        with refused(words):
            in_trainer(model, inputs, place.group)
        with refused(words):
            in_own_loop(model, inputs, place.group, "zigzag", list(plain))
        set_context_parallel_group(model, None)
    with refused("weight=2.0 is no argument"):
        in_trainer(model, moved(plain, device) | {"weight": 2.0}, place.group)


def test_what_cannot_be_honoured_is_refused_by_name_on_every_rank(ranks, target):
    ranks.run(2, bad_markers_are_refused, target.device)


def test_a_square_mask_is_refused_where_it_would_replace_a_window():
    model, eager = models("cpu", "mistral")
    with refused("replace the model's window or chunk of 5"):
        model(IDS, additive(NUMBERS))
    short = additive(1 + RUN_ON // 4)
    found, expected = (each(IDS, short).logits for each in (model, eager))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


def test_a_model_that_counts_positions_from_the_mask_never_sees_its_numbers():
    model, eager = models("cpu", "opt")
    expected = eager(IDS, additive(NUMBERS), position_ids=RUN_ON).logits
    torch.testing.assert_close(model(IDS, NUMBERS).logits, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["seq_idx", "offsets", "a numbered mask", "a boolean square"])
def test_a_model_that_mixes_tokens_beside_attention_refuses_each_kind_of_pack(name):
    model = small_model("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1)
    with refused("convolutions"):
        model(IDS, position_ids=RUN_ON, **MARKED[name][0])


def test_a_marker_cannot_start_a_document_after_a_cache():
    model = small_model("llama")
    after = torch.cat([torch.ones_like(IDS), NUMBERS], 1)
    for name, marker in ("seq_idx", NUMBERS), ("attention_mask", after):
        with refused(f"{name}.* cache"):
            model(IDS, past_key_values=model(IDS).past_key_values, **{name: marker})


def test_labels_on_padding_are_refused_without_cp_too():
    model, mask = small_model("llama"), (RUN_ON < 12).expand(2, -1)
    with refused("labels train on 6 tokens of padding"):
        model(IDS, mask, labels=IDS)
    assert model(IDS, mask, labels=IDS.masked_fill(~mask, -100)).loss.isfinite()


@pytest.mark.parametrize(
    "marker", [{"attention_mask": NUMBERS}, {"seq_idx": NUMBERS}, {"cu_seq_lens_q": OFFSETS}]
)
def test_shift_labels_stops_at_each_marker(marker):
    ends = shift_labels(IDS, RUN_ON, **marker) == -100
    assert ends.nonzero().tolist() == [[0, 3], [0, 11], [0, 15], [1, 7], [1, 15]]


def pads_with_the_batchs_own_ignore_index(place, device):
    model, eager = models(device)
    ids = IDS[:, :13].to(device)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(ids < 10, 0), "ignore_index": 0}
    torch.testing.assert_close(in_trainer(model, inputs, place.group).loss, eager(**inputs).loss)


def test_added_padding_has_no_target_whatever_marks_that(ranks, target):
    ranks.run(2, pads_with_the_batchs_own_ignore_index, target.device)


@pytest.mark.long
@pytest.mark.fullgraph
@pytest.mark.parametrize("name", ["seq_idx", "offsets in a list", "a numbered mask"])
def test_a_compiled_model_reads_markers_in_one_graph(name):
    model = small_model("llama", use_cache=False)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = {"input_ids": IDS, "position_ids": RUN_ON} | MARKED[name][0]
    torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["seq_idx", "attention_mask"])
def test_a_cache_that_holds_a_pack_cannot_be_continued(name):
    model, token = small_model("llama"), IDS[:, 4:5]
    cache = model(IDS, **{name: NUMBERS}, use_cache=True).past_key_values
    for _ in range(2):
        with refused("filled from packed documents"):
            model(token, past_key_values=cache)
    cache.crop(-12)  # Only the first documents are left.
    found = model(token, past_key_values=cache).logits
    torch.testing.assert_close(found, model(IDS[:, :5]).logits[:, 4:], atol=1e-4, rtol=1e-4)


def test_a_cache_position_must_count_on_from_the_cache():
    model = small_model("llama")
    cache = model(IDS, cache_position=torch.arange(16), use_cache=True).past_key_values
    with refused("cache_position=.* would be ignored"):
        model(IDS[:, :1], past_key_values=cache, cache_position=torch.tensor([3]))
    model(IDS[:, :1], past_key_values=cache, cache_position=torch.tensor([16]))


def test_offsets_that_count_only_real_tokens_are_refused():
    mask = torch.tensor([[1, 1, 1, 1, 0], [1] * 5])
    with refused("last document ends at token 10"):
        small_model("llama")(IDS[:, :5], attention_mask=mask, cu_seq_lens_q=[0, 4, 9])


def test_a_label_that_follows_padding_is_named_as_the_cause():
    model, mask = small_model("llama"), torch.tensor([[1, 1, 1, 0, 2, 2, 2, 0]])
    labels = IDS[:1, :8].masked_fill(mask == 0, -100)
    with refused("first token of 1 documents from the padding"):
        model(IDS[:1, :8], attention_mask=mask, labels=labels)
    labels[0, 4] = -100
    assert model(IDS[:1, :8], attention_mask=mask, labels=labels).loss.isfinite()


@pytest.mark.fullgraph
def test_markers_of_a_fixed_shape_fit_an_input_whose_length_is_symbolic():
    def checked(ids, position_ids, attention_mask, seq_idx):
        given = {"position_ids": position_ids, "attention_mask": attention_mask, "seq_idx": seq_idx}
        return shards_of(ids, given, given, {}, 2).tokens + 1

    ids, *markers = (torch.ones(2, 8, dtype=torch.long) for _ in range(4))
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    assert torch.compile(checked, fullgraph=True, backend="eager")(ids, *markers).equal(ids + 1)
