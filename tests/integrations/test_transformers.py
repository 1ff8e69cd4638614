"""Hugging Face models with attn_implementation="te_cp", against the same models in eager."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from te_cp_attention import functional, pad_packed, shard
from te_cp_attention.integrations.transformers import (
    reading,
    register,
    set_context_parallel_group,
    shift_labels,
)
from te_cp_attention.integrations.transformers.rows import PADDING, read_row
from tests.support.hugging_face import refused, small_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Input(NamedTuple):
    """Whole tensors, the documents in them as (row, start, length), and how the user shards."""

    ids: torch.Tensor
    positions: torch.Tensor
    mask: torch.Tensor | None
    documents: list
    offsets: list | None = None
    whole_mask: bool = False
    layout: str = "zigzag"


def input_of(rows, tokens, padding_position=0, masked=True, **how):
    """`rows` lists each row's documents as (start, length)."""
    ids = torch.randint(1, 50, (len(rows), tokens), generator=torch.Generator().manual_seed(1))
    positions, mask = torch.full_like(ids, padding_position), torch.zeros_like(ids)
    documents = [(row, *each) for row, spans in enumerate(rows) for each in spans]
    for row, start, length in documents:
        positions[row, start : start + length] = torch.arange(length)
        mask[row, start : start + length] = 1
    return Input(ids, positions, mask if masked else None, documents, **how)


PADDED = [[(0, 24)], [(0, 13)], [(9, 15)], []]
GAPS, OFFSETS = [[(0, 21), (24, 2), (36, 10)]], [0, 24, 36, 48]
UNEVEN = [[(0, 3), (3, 17), (20, 4)]]
INPUTS = {
    "dense": input_of([[(0, 24)]] * 2, 24, masked=False),
    "left and right padding": input_of(PADDED, 24, padding_position=1),
    "whole mask": input_of(PADDED, 24, whole_mask=True),
    "pack by row": input_of([[(0, 7), (7, 1), (8, 16)], [(0, 19), (19, 5)]], 24, masked=False),
    "padded packs by row": input_of([[(3, 7), (10, 9)], [(0, 24)]], 24),
    "pack by document": input_of([[(0, 12), (12, 36)]], 48, masked=False, offsets=[0, 12, 48]),
    "pack by document, masked": input_of(GAPS, 48, offsets=OFFSETS),
    "pack by document, whole mask": input_of(GAPS, 48, offsets=OFFSETS, whole_mask=True),
    "pack by document, unmasked zeros": input_of(GAPS, 48, masked=False, offsets=OFFSETS),
    "balanced pack": input_of(UNEVEN, 24, masked=False, offsets=[0, 3, 20, 24], layout="balanced"),
    "balanced, masked": input_of(GAPS, 48, offsets=OFFSETS, layout="balanced"),
    "balanced padded rows": input_of(PADDED, 24, layout="balanced"),
    "contiguous pack": input_of(UNEVEN, 24, masked=False, layout="contiguous"),
}


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters()}


def stock(model, given):
    """Each document alone: no mask, packing or shifting of ours is involved."""
    logits, loss = torch.zeros(*given.ids.shape, model.config.vocab_size), 0
    count = sum(length - 1 for *_, length in given.documents)
    for row, start, length in given.documents:
        ids = given.ids[row, None, start : start + length].to(model.device)
        out = model(ids, labels=ids, num_items_in_batch=count)
        logits[row, start : start + length], loss = out.logits[0].detach().cpu(), loss + out.loss
    loss.backward()
    return logits, loss.item(), gradients_of(model)


def ours(model, given, group):
    size, rank = (group.size(), group.rank()) if group else (1, 0)

    def own(x):
        offsets = [0, x.size(1)] if given.offsets is None else given.offsets
        how = {"cu_seqlens_padded": offsets, "layout": given.layout}
        return shard(x, size, rank, seq_dim=1, **how).to(model.device)

    set_context_parallel_group(model, group, layout=given.layout)
    offsets = torch.tensor(given.offsets) if given.offsets and given.layout == "balanced" else None
    targets = shift_labels(given.ids, given.positions, given.mask)
    mask = given.mask
    if mask is not None:
        mask = mask.to(model.device) if given.whole_mask else own(mask)
    out = model(
        own(given.ids),
        attention_mask=mask,
        position_ids=own(given.positions),
        labels=own(targets),
        shift_labels=own(targets),
        num_items_in_batch=(targets != -100).sum(),
        cu_seq_lens_q=offsets,
    )
    out.loss.backward()
    loss, gradients = out.loss.detach(), gradients_of(model)
    for share in (loss, *gradients.values()) if group else ():
        dist.all_reduce(share, group=group)
    return own, out.logits.detach(), loss.item(), gradients


def assert_matches(model, given, group):
    own, logits, loss, gradients = ours(model, given, group)
    model.zero_grad()
    set_context_parallel_group(model, None)
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
    expected_logits, expected_loss, expected_gradients = stock(model, given)
    real = own(expected_logits.any(2))
    torch.testing.assert_close(logits[real], own(expected_logits)[real], atol=5e-4, rtol=1e-4)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name, expected in expected_gradients.items():
        assert gradients[name].sub_(expected).norm() <= 2e-4 * expected.norm(), name


def small_model_matches(place, device, family, names):
    for name in names:
        assert_matches(small_model(family).to(device), INPUTS[name], place and place.group)


def run(ranks, size, function, *arguments):
    return ranks.run(size, function, *arguments) if size > 1 else [function(None, *arguments)]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", INPUTS)
def test_llama_matches_on_every_kind_of_batch(ranks, target, name, size):
    run(ranks, size, small_model_matches, target.device, "llama", [name])


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_windows_softcap_and_sinks_match(ranks, target, family, size):
    names = ["dense", "left and right padding", "padded packs by row", "pack by document, masked"]
    run(ranks, size, small_model_matches, target.device, family, names)


def checkpointed(place, device, reentrant):
    model = small_model("gemma2").to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with (
        patch.object(reading, "gather", wraps=reading.gather) as gather,
        patch.object(functional, "attend_rows", wraps=functional.attend_rows) as attend,
    ):
        assert_matches(model, INPUTS["padded packs by row"], place.group)
    return gather.call_count, attend.call_count


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_rerun_without_another_gather(ranks, target, reentrant):
    layers, passes = 2, 2
    counts = ranks.run(2, checkpointed, target.device, reentrant)
    assert counts == [(1, layers * passes)] * 2


@pytest.mark.parametrize("padding", [0, PADDING])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_sharded_pack_is_read_rightly_or_refused(size, padding):
    """Checks, through each token's identity, which tokens end up together and in which order."""
    random, refused = np.random.default_rng(size), 0
    for _ in range(200):
        lengths = random.integers(1, random.choice([4, 12, 60]), random.integers(1, 5))
        positions = torch.cat([torch.arange(length) for length in lengths])
        bounds, by_document = [0, *lengths.cumsum().tolist()], random.random() < 0.6
        cuts = bounds if by_document else [0, bounds[-1]]
        multiple = int(random.choice([1, 1, 2, 5]))
        positions, offsets = pad_packed(positions, cuts, size, multiple=multiple, value=padding)
        names, _ = pad_packed(torch.arange(bounds[-1]), cuts, size, multiple=multiple, value=-1)
        positions, names = (
            np.stack([shard(x, size, rank, cu_seqlens_padded=offsets) for rank in range(size)])
            for x in (positions, names)
        )
        try:
            row = read_row(positions)
        except ValueError:
            refused += 1
            continue
        whole = names.ravel()[row.ownership.order().argsort()]
        found = [whole[at : at + n].tolist() for at, n in zip(*row[1:], strict=True)]
        expected = [list(range(at, at + n)) for at, n in zip(bounds, lengths, strict=False)]
        assert sorted(each for each in found if each != [-1]) == expected
    assert refused <= 10  # Only documents of a few tokens can fit both ways.


def test_positions_that_fit_both_ways_of_sharding_are_refused():
    with pytest.raises(ValueError, match="fit two packs"):
        read_row(np.array([[0, 0, 0, 0], [1, 0, 1, 0]]))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_generation_without_cp_matches(target, family):
    given = input_of([[(0, 8)], [(5, 3)]], 8)
    options = {"attention_mask": given.mask.to(target.device), "max_new_tokens": 6}
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model, reference = (small_model(family, each).to(target.device) for each in ("te_cp", "eager"))
    ids = given.ids.to(target.device)
    found, expected = (each.eval().generate(ids, **options).logits for each in (model, reference))
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    with refused("dynamic cache"):
        model.generate(ids, cache_implementation="static", **options)


def test_register_applies_its_config():
    model = small_model("llama")
    register({"backend": "flash"})
    with refused("backend='flash'"):
        model(torch.ones(1, 4, dtype=torch.long))


def test_register_does_nothing_when_disabled():
    from transformers import AttentionInterface, AttentionMaskInterface

    with (
        patch.object(AttentionInterface, "register") as attend,
        patch.object(AttentionMaskInterface, "register") as mask,
    ):
        register({"enabled": False})
    assert not attend.called
    assert not mask.called


def follows_the_registered_layout(place, device):
    model, given = small_model("llama").to(device), INPUTS["balanced pack"]
    whole = {"input_ids": given.ids.to(device), "position_ids": given.positions.to(device)}
    how = {"seq_dim": 1, "cu_seqlens_padded": given.offsets, "layout": "balanced"}
    own = {name: shard(x, 2, place.rank, **how) for name, x in whole.items()}
    expected = shard(model(**whole).logits, 2, place.rank, **how)
    for arguments in {"config": {"layout": "balanced"}}, {"layout": "balanced"}:
        register(**arguments)
        set_context_parallel_group(model, place.group)
        found = model(**own, cu_seq_lens_q=torch.tensor(given.offsets)).logits
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
    with refused("cu_seq_lens_q is missing"):
        model(**own)


def test_the_layout_defaults_to_the_one_that_register_got(ranks, target):
    ranks.run(2, follows_the_registered_layout, target.device)


def test_shift_labels_stops_at_documents_and_padding():
    labels, positions = torch.arange(7)[None], torch.tensor([[0, 0, 1, 0, 1, 2, 3]])
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 0]])
    assert shift_labels(labels, positions, mask).tolist() == [[-100, 2, -100, 4, 5, -100, -100]]


@pytest.fixture(scope="module")
def smol():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(SMOL, allow_patterns=["*config.json", "model.*", "tokenizer*"])
    except Exception as error:
        if os.environ.get("CI", "").lower() == "true":
            raise
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")


def real_weights_match(place, device, folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    register()
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="te_cp", dtype=torch.float32
    ).to(device)
    text = "The river rose all night, and by morning the low fields on both banks were under water."
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids[:, :16]
    given = input_of([[(0, 16)]], 16, masked=False)._replace(ids=ids)
    assert_matches(model, given, place.group)


@pytest.mark.long
def test_smollm2_logits_and_gradients_match_at_cp_2(ranks, target, smol):
    ranks.run(2, real_weights_match, target.device, smol)


def trains(place, device):
    from examples.finetune_llama import train_step

    model, ids = small_model("llama").to(device), INPUTS["dense"].ids.to(device)
    with torch.no_grad():
        before = model(ids, labels=ids).loss.item()
    set_context_parallel_group(model, place.group)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    losses = [train_step(model, optimizer, ids, place.group) for _ in range(5)]
    return before, losses, model.lm_head.weight.detach().cpu()


def test_the_example_learns_and_keeps_ranks_in_step(ranks, target):
    (before, losses, weights), (_, _, others) = ranks.run(2, trains, target.device)
    assert losses[0] == pytest.approx(before, rel=1e-5 if target.device == "cpu" else 2e-2)
    assert losses[-1] < 0.7 * losses[0]
    assert torch.equal(weights, others)


def snippets_run(place):
    """The page's code, with a small model in place of the download."""
    page = Path(__file__).parents[2].joinpath("docs", "hugging-face-loop.md").read_text()
    names = {"cp_group": place.group}
    with patch(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda name, attn_implementation: small_model("llama", attn_implementation),
    ):
        for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(snippet, names)
    return names["logits"].shape


def test_the_documented_snippets_run(ranks, target):
    if target.device != "cpu":
        pytest.skip("The snippets make CPU tensors.")
    assert ranks.run(2, snippets_run) == [(1, 36, 50)] * 2
