"""Documents of text, or with a picture or a sound, for any tiny model; and their batches."""

import inspect
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

PER_TOKEN = "input_ids", "token_type_ids", "mm_token_type_ids", "attention_mask", "position_ids"


class Batch(NamedTuple):
    inputs: dict
    real: torch.Tensor  # [rows, tokens]: the documents, in their order


def words(count, seed):
    return torch.randint(3, 60, (1, count), generator=torch.Generator().manual_seed(seed))


def texts(lengths):
    return [{"input_ids": words(length, length)} for length in lengths]


def _picture_forms(vision, seed):
    """What the processors of different families make of one small picture."""

    def pixels(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    def first(name, default):
        value = getattr(vision, name, None) or default
        return value[0] if isinstance(value, list | tuple) else value

    side, patch = first("image_size", 16), first("patch_size", 4)
    sizes, grid = torch.tensor([[side, side]]), torch.tensor([[1, 8, 6]])
    places = torch.cartesian_prod(torch.arange(9), torch.arange(9))[None]
    for shape in (3 * first("temporal_patch_size", 1) * patch**2,), (3, patch, patch):
        yield {"pixel_values": pixels(48, *shape), "image_grid_thw": grid}
    yield {"pixel_values": pixels(1, 81, 3 * patch**2), "image_position_ids": places}
    yield {"pixel_values_images": pixels(1, 3, side, side)}
    for tiles in (), (1,), (2,):
        yield {"pixel_values": pixels(1, *tiles, 3, side, side)}
        yield {"pixel_values": pixels(1, *tiles, 3, side, side), "image_sizes": sizes}


def _token_counts(model, picture):
    """Those worth a try, largest first: a model may not notice that it has too few."""
    try:
        found = model.base_model.get_image_features(**picture, return_dict=True).pooler_output
    except Exception:
        return 16, 12, 4
    return [sum(x.numel() for x in found) // model.get_input_embeddings().weight.size(1)]


def _with_medium(model, token, medium, count, before, after):
    marks = torch.full((1, count), token)
    ids = torch.cat([words(before, before), marks, words(after + -count % 4, after)], 1)
    takes, is_picture = inspect.signature(model.forward).parameters, ids == token
    types = {name: is_picture.long() for name in PER_TOKEN[1:3] if name in takes}
    if model.config.model_type == "paligemma":  # 0 is the prefix: the picture and a question.
        types = {"token_type_ids": (torch.arange(ids.size(1))[None] > before + count).long()}
    return {"input_ids": ids, **types, **medium}


def _sound_forms(seed):
    """What the processors of different families make of one short sound."""

    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    for bins, frames in (128, 32), (128, 100):
        spectrum = {"input_features": noise(1, bins, frames)}
        for name in "input_features_mask", "feature_attention_mask":
            yield spectrum | {name: torch.ones(1, frames, dtype=torch.long)}
        yield spectrum
    for width in 128, 160, 560:
        spectrum = {"input_features": noise(1, 20, width)}
        yield spectrum
        yield spectrum | {"input_features_mask": torch.ones(1, 20, dtype=torch.bool)}
    for shape in (1, 1, 12800), (1, 3200):
        yield {"input_values": noise(*shape), "padding_mask": torch.ones(1, shape[-1]).long()}


@torch.no_grad()
def _documents_with(model, token_name, pairs, counts):
    """Two documents with one of a pair each, or None if the model takes none of the pairs."""
    takes = inspect.signature(model.forward).parameters
    for forms in pairs:
        for count in counts(forms[0]) if forms[0].keys() <= takes.keys() else ():
            with suppress(Exception):
                token = getattr(model.config, token_name)
                first = _with_medium(model, token, forms[0], count, 2, 6)
                one, other = (model(**first | form).logits for form in forms)
                if one.shape[:2] == first["input_ids"].shape and not torch.equal(one, other):
                    return [first, _with_medium(model, token, forms[1], count, 1, 3)]
    return None


def illustrated(model):
    vision = getattr(model.config, "vision_config", None)
    pairs = zip(_picture_forms(vision, 0), _picture_forms(vision, 1), strict=True)
    return _documents_with(model, "image_token_id", pairs, partial(_token_counts, model))


def voiced(model):
    pairs = zip(_sound_forms(0), _sound_forms(1), strict=True)
    return _documents_with(model, "audio_token_id", pairs, lambda _: range(25, 1, -1))


def counting(document):
    return torch.arange(document["input_ids"].size(1))[None]


def packed(documents, **others):
    inputs = {
        name: torch.cat([each[name] for each in documents], -1 if name in PER_TOKEN else 0)
        for name in documents[0]
    }
    return Batch(inputs | others, torch.ones_like(inputs["input_ids"], dtype=torch.bool))


def padded(documents, left=()):
    """A row for each. `left` lists the rows that are padded on that side."""
    longest, rows = max(each["input_ids"].size(1) for each in documents), []
    for number, document in enumerate(documents):
        missing = longest - document["input_ids"].size(1)
        sides = (missing, 0) if number in left else (0, missing)
        row = document | {"attention_mask": torch.ones_like(document["input_ids"])}
        rows.append({name: pad(x, sides) if name in PER_TOKEN else x for name, x in row.items()})
    inputs = {
        name: torch.cat([row[name] for row in rows], -2 if name in PER_TOKEN else 0)
        for name in rows[0]
    }
    return Batch(inputs, inputs["attention_mask"].bool())
