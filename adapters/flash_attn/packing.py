"""Index arithmetic on `cu_seqlens`. None of it reads a value back from the device."""

import torch
from torch import Tensor


def even_boundaries(batch: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device)


def pack_lse(lse: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    """[batch, heads, max_seqlen] -> [heads, tokens]."""
    batch, heads, longest = lse.shape
    rows, sequence = _locate(cu_seqlens, tokens, in_32_bits=lse.numel() < 1 << 31)
    # The clamp keeps tokens beyond the last boundary inside the tensor.
    position = rows.sub_(cu_seqlens.index_select(0, sequence)).clamp_max_(longest - 1)
    # One flat index costs the host less than a pair of them.
    reach = (batch * heads - heads + 1) * longest
    from_each_head = lse.contiguous().as_strided((heads, reach), (longest, 1))
    return from_each_head.index_select(1, position.add(sequence, alpha=heads * longest))


def unpack_lse(lse: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """[heads, tokens] -> [batch, heads, max_seqlen]. No kernel reads beyond a sequence's end."""
    heads, tokens = lse.shape
    longer = torch.constant_pad_nd(lse, (0, max_seqlen))
    head_step, token_step = longer.stride()
    from_each_token = longer.as_strided(
        (tokens + 1, heads, max_seqlen), (token_step, head_step, token_step)
    )
    return from_each_token.index_select(0, cu_seqlens[:-1])


def without_partner(cu_seqlens: Tensor, cu_partner: Tensor, tokens: int) -> Tensor:
    """[tokens] bool: the tokens of sequences that are empty on the other side."""
    return (cu_partner.diff() == 0)[_locate(cu_seqlens, tokens)[1]]


def above_diagonal(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, tokens: int) -> Tensor:
    """[tokens] bool: the queries that a causal mask, aligned bottom-right, leaves with no key."""
    rows, sequence = _locate(cu_seqlens_q, tokens)
    return rows < (cu_seqlens_q[1:] - cu_seqlens_k.diff())[sequence]


def assert_enough_keys(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    enough = (cu_seqlens_k.diff() >= cu_seqlens_q.diff().clamp_min_(1)).all()
    torch._assert_async(
        enough,
        "Up to 2.8.3, flash-attn's Triton backend corrupts memory if a causal sequence has no keys "
        "or more queries than keys. Leave those queries out, or use another backend.",
    )


def align_ends(cu_source: Tensor, cu_target: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Lay each source sequence against the end of its target sequence.

    For each of the target's `tokens`: the source row that lands there, and whether none does.
    """
    rows, sequence = _locate(cu_target, tokens)
    source = rows + (cu_source - cu_target)[1:][sequence]
    vacant = (source < cu_source[sequence]) | (rows >= cu_target[-1])
    return source.masked_fill_(vacant, 0), vacant


def take_rows(x: Tensor, alignment: tuple[Tensor, Tensor], fill: float = 0.0) -> Tensor:
    source, vacant = alignment
    return x[source].masked_fill_(vacant.view(-1, *[1] * (x.dim() - 1)), fill)


def _locate(cu_seqlens: Tensor, tokens: int, in_32_bits: bool = False) -> tuple[Tensor, Tensor]:
    """Every token's number, and the number of its sequence."""
    rows = torch.arange(tokens, dtype=torch.int32, device=cu_seqlens.device)
    return rows, torch.bucketize(rows, cu_seqlens[1:-1], right=True, out_int32=in_32_bits)
