"""Training text as byte tokens, drawn the same way on every rank."""

import random
import re
from pathlib import Path

from examples.recipe import Recipe

VOCABULARY_SIZE = 256


def read_text(path: Path | None, seq_length: int) -> bytes:
    """The user's file, or Python's own reference manual."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n\n".join(topics[name] for name in sorted(topics)).encode()
    else:
        text = path.read_bytes()
    if len(text) <= seq_length:
        raise ValueError(
            f"{path or 'The default text'} has {len(text)} bytes, and seq_length={seq_length} "
            "needs more. Give a longer file with --text."
        )
    return text


def draw_microbatches(text: bytes, recipe: Recipe, step: int) -> list[list[bytes]]:
    """Per microbatch, its rows or its packed documents, each with one more byte for the labels."""
    generator = random.Random(step)

    def draw_row() -> bytes:
        start = generator.randrange(len(text) - recipe.seq_length)
        return text[start : start + recipe.seq_length + 1]

    if recipe.packed:
        multiple = 1 if recipe.layout == "balanced" else 2 * recipe.cp_size
        return [_paragraphs(draw_row(), multiple) for _ in range(recipe.microbatches)]
    return [
        [draw_row() for _ in range(recipe.micro_batch_size)] for _ in range(recipe.microbatches)
    ]


def _paragraphs(row: bytes, multiple: int) -> list[bytes]:
    """Cut a row at blank lines, leaving room to pad each document to `multiple` tokens."""
    tokens = room = len(row) - 1
    ends = [match.end() for match in re.finditer(rb"(\r?\n){2,}", row[:tokens])]
    documents = []
    for start, end in zip([0, *ends], [*ends, tokens], strict=True):
        length = min(end - start, room)
        if length > 0:
            documents.append(row[start : start + length + 1])
            room -= length + -length % multiple
    return documents
