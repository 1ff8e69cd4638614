"""The `DSAttention` of megatron-core 0.21, on this rank's own rows.

It keeps Megatron's indexer, parameters, checkpoints, class name and logging. Importing this module
imports Megatron.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.experimental_attention_variant import dsa as stock
from torch import Tensor

from .megatron import Served, SparseOperations

_KEPT = "te_cp_chosen"
# Whether a layer predicts further tokens, and its number. Such layers may count from 1 again.
_Place = tuple[bool, int]


@dataclass
class _Shared:
    """The keys that one layer chose, for the layers after it."""

    chosen: Tensor
    came_early: bool  # They replaced keys that a recompute was still going to read.
    recomputes_due: int = 0


class _Index(NamedTuple):
    """What the indexer scores by, with the batch dimension first."""

    q: Tensor
    k: Tensor
    weights: Tensor


class DSAttention(Served, stock.DSAttention):
    is_mtp_layer: bool  # Whoever builds one supplies it.

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: None,
        attention_mask: Tensor | None,
        x: Tensor,
        qr: Tensor,
        position_ids: Tensor | None = None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        up_v_weight: Tensor | None = None,
    ) -> Tensor:
        """As in Megatron, a causal layer reads no mask tensor. The layout gives the positions."""
        _refuse_other_calls(attn_mask_type, value, attention_bias, up_v_weight)
        assert up_v_weight is not None
        operations: SparseOperations = self.operations(x, packed_seq_params, self.pg_collection)
        q, kv = _batch_first(query), _batch_first(key).squeeze(2)
        carrier = self._get_index_share_carrier(packed_seq_params, attention_mask)
        shared = vars(carrier).setdefault(_KEPT, {}) if self.index_share else {}
        coefficient = self.config.dsa_indexer_loss_coeff or 0.0
        is_trained = self.training and torch.is_grad_enabled() and coefficient > 0
        loss = None
        if self.skip_topk:
            chosen = self._chosen_earlier(shared, qr)
        else:
            with torch.set_grad_enabled(is_trained):
                index = self._index(x, qr, packed_seq_params)
            if self.indexer.index_kpool > 1:
                chosen = self._chosen_by_pool(operations, index)
            else:
                index = self._scored(index)
                chosen, kv = operations.select_keys(*index, top_k=self.index_topk, prefetch=kv)
            self._share(shared, chosen)
            if is_trained:
                loss = self._loss(operations, index, q, kv, chosen, packed_seq_params)
        latents = operations.attend_selected(
            q, kv, chosen, v_dim=self.config.kv_lora_rank, scale=self.softmax_scale
        )
        out = torch.einsum("bshc,hdc->sbhd", latents, up_v_weight.to(q.dtype))
        out = out.contiguous().flatten(2)
        return out if loss is None else stock.DSAIndexerLossAutoScaler.apply(out, loss)

    def _index(self, x: Tensor, qr: Tensor, params: Any) -> _Index:
        """The indexer's loss must not reach the rest of the model."""
        with _rope_without_waiting():
            parts = self.indexer.forward_before_topk(x.detach(), qr.detach(), params)
        q, k, weights = (part.transpose(0, 1) for part in parts)
        return _Index(q, k, weights.float())

    def _scored(self, index: _Index) -> _Index:
        """Without a ReLU the heads add up to one, whose score `s` is `relu(s) - relu(-s)`."""
        if self.config.dsa_indexer_scoring_relu:
            return index
        summed = (index.q * index.weights[..., None]).sum(-2).to(index.q.dtype)
        ones = torch.ones_like(index.weights[..., 0])
        return _Index(torch.stack([summed, -summed], -2), index.k, torch.stack([ones, -ones], -1))

    def _chosen_by_pool(self, operations: SparseOperations, index: _Index) -> Tensor:
        """All tokens of the best groups. Megatron trains no such indexer."""
        indexer, size = self.indexer, self.indexer.index_kpool
        groups = operations.groups_of(size)
        gates, indexer._kpool_gate_score = indexer._kpool_gate_score.transpose(0, 1), None
        tokens = groups.gather(torch.cat([index.k, gates], -1)).flatten(1, 2).transpose(0, 1)
        pooled = stock._kpool_compress_keys(
            *tokens.chunk(2, -1), indexer.index_kpool_compress_ape, size
        )
        q, k = index.q, pooled.transpose(0, 1).contiguous()
        if indexer.index_kpool_use_quantization:
            q, k = stock._kpool_fp8_input(q), stock._kpool_fp8_input(k)
        elif self.config.dsa_indexer_rotate_activation:
            q, k = stock.rotate_activation(q), stock.rotate_activation(k)
        dtype = index.q.dtype
        index = self._scored(_Index(q.to(dtype), groups.spread(k.to(dtype)), index.weights))
        chosen = operations.select_keys(*index, top_k=self.index_topk // size, pool=size)
        return groups.tokens_of(chosen, indexer.index_kpool_always_select_tail)

    def _loss(
        self,
        operations: SparseOperations,
        index: _Index,
        q: Tensor,
        kv: Any,
        chosen: Tensor,
        params: Any,
    ) -> Tensor:
        """This rank's share, scaled and logged as Megatron does it."""
        config, rows = self.config, len(q) * operations.real_rows
        is_real = stock.dsa_masking.extract_query_valid_rows_from_packed_seq_params(
            params, b=q.size(0), sq=q.size(1), device=q.device
        )
        q = q.detach()
        if is_real is not None:
            # With zeros for both, a row's target and its prediction are the same even spread.
            q = q * is_real[..., None, None]
            index = index._replace(weights=index.weights * is_real[..., None])
            rows = is_real.sum().clamp_min(1)
        keys = chosen if config.dsa_indexer_use_sparse_loss else None
        total = operations.indexer_loss(
            *index, q, kv, keys, scale=self.softmax_scale, tp_group=self.pg_collection.tp
        )
        raw = total if config.calculate_per_token_loss else total / rows
        loss = raw * config.dsa_indexer_loss_coeff
        role = "reduce_group" if config.calculate_per_token_loss else "avg_group"
        stock.DSAIndexerLossLoggingHelper.save_loss_to_tracker(
            loss, self.layer_number, config.num_layers, raw_loss=raw, **{role: operations.group}
        )
        return loss

    def _share(self, shared: dict[_Place, _Shared], chosen: Tensor) -> None:
        place = self.is_mtp_layer, self.layer_number
        last = shared.get(place)
        if last is None or not _is_recompute():
            is_early = last is not None and last.recomputes_due > 0
            shared[place] = _Shared(chosen, is_early)

    def _chosen_earlier(self, shared: dict[_Place, _Shared], qr: Tensor) -> Tensor:
        """The keys that the source layer chose for this microbatch.

        Without `PackedSeqParams`, Megatron mostly keeps them on the config, where a pipeline's next
        microbatch replaces them before this one is recomputed. A selective recompute gets the same
        `qr` again, so they are kept on its memory too.
        """
        kept = vars(qr.untyped_storage()).setdefault(_KEPT, {})
        if _is_recompute() and self.layer_number in kept:
            return kept[self.layer_number]
        in_decoder = shared.get((False, self.source_layer))
        if (found := shared.get((self.is_mtp_layer, self.source_layer), in_decoder)) is None:
            raise RuntimeError(
                f"Layer {self.layer_number} reuses the keys that layer {self.source_layer} chose, "
                "but did not find them. Begin each pipeline stage with a layer that has an "
                "indexer, and give all layers the same packed_seq_params object."
            )
        if _is_recompute():
            if found.came_early:
                raise RuntimeError(
                    f"With dsa_indexer_topk_freq={self.index_topk_freq}, this recompute would get "
                    "another microbatch's keys. Give each microbatch a packed_seq_params object "
                    "of its own, or without those, set experimental_attention_variant='dsa'."
                )
            found.recomputes_due -= 1
        elif self.training and not torch.is_grad_enabled():
            found.recomputes_due += 1
        kept[self.layer_number] = found.chosen
        return found.chosen


def _refuse_other_calls(mask_type: Any, value: Any, bias: Any, up_v_weight: Any) -> None:
    if mask_type != AttnMaskType.causal:
        raise ValueError(
            f"DSAttention got attn_mask_type={mask_type}. Give its layer AttnMaskType.causal."
        )
    if value is not None or bias is not None or up_v_weight is None:
        raise ValueError(
            "DSAttention got a value or an attention_bias, or no up_v_weight. Call it as "
            "AbsorbedMLASelfAttention does."
        )


def _batch_first(x: Tensor) -> Tensor:
    """Of `[rows, batch, heads, width]`, or of a pack, which has no batch dimension."""
    return x[None] if x.dim() == 3 else x.transpose(0, 1)


def _is_recompute() -> bool:
    return torch._C._current_graph_task_id() != -1


@contextmanager
def _rope_without_waiting() -> Iterator[None]:
    """The indexer passes no `max_seqlen`, so RoPE would read a pack's offsets from the GPU."""
    rotate: Callable[..., Tensor] = stock.apply_rotary_pos_emb

    def by_position(x: Tensor, table: Tensor, **rest: Any) -> Tensor:
        return rotate(x, table, **{"max_seqlen": len(table)} | rest)

    stock.apply_rotary_pos_emb = by_position
    try:
        yield
    finally:
        stock.apply_rotary_pos_emb = rotate
