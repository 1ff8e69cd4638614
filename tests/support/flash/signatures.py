"""Every known signature of flash-attn's private functions, as a history of each parameter.

A word is `name`, with `=default` if it is optional, and `[first:end]` if only some revisions have
it; `end` is excluded. FA2's revisions are its versions, FA3's are dates, since its version stood
still, and FA4's are beta numbers, with 0 for the preview inside flash-attn 2.8.3.
"""

import re

from packaging.version import Version

REVISIONS = {
    2: "2.0.0 2.0.1 2.0.2 2.1.0 2.3.0 2.4.0 2.4.1 2.5.7 2.6.0 2.6.1 2.6.2 2.7.0 2.7.3 2.8.4",
    3: "2024.7 2024.11 2025.1 2025.2.7 2025.3.1 2025.3.15 2025.3.21 2025.4.10 2025.12.4",
    4: "3 5 9 10 17 19 20 25 26 31 32 33 39 43",
}

_PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_GRADIENTS = "dout q k v out softmax_lse dq dk dv"
_FA2_SCORES = """dropout_p softmax_scale causal window_size[2.3:2.7] window_size_left[2.7:]
    window_size_right[2.7:] softcap[2.6:] alibi_slopes[2.4:]"""
_FA2_BACKWARD = f"{_FA2_SCORES} deterministic[2.4.1:] rng_state=None[2.0.2:]"

FA2 = {
    "_flash_attn_forward": f"q k v {_FA2_SCORES} return_softmax",
    "_flash_attn_backward": f"{_GRADIENTS} {_FA2_BACKWARD}",
    "_flash_attn_varlen_forward": f"""q k v {_PACKING} dropout_p softmax_scale causal
        window_size[2.3:2.6.2] softcap[2.6:2.6.2] alibi_slopes[2.4:2.6.2] return_softmax[:2.6.2]
        window_size=(-1,-1)[2.6.2:2.7] window_size_left=-1[2.7:] window_size_right=-1[2.7:]
        softcap=0.0[2.6.2:] alibi_slopes=None[2.6.2:] return_softmax=False[2.6.2:]
        block_table[2.5.7:2.6.1] block_table=None[2.6.1:] leftpad_k=None[2.6.1:]
        seqused_k=None[2.6.2:] zero_tensors=False[2.7.3:] num_splits=0[2.8.4:]""",
    "_flash_attn_varlen_backward": f"""{_GRADIENTS} {_PACKING} {_FA2_BACKWARD}
        zero_tensors=False[2.7.3:]""",
}

EARLY_FA3 = {
    "_flash_attn_forward": """q k v softmax_scale causal window_size[2024.11:]
        descale_q=None[2024.11:] descale_k=None[2024.11:] descale_v=None[2024.11:]
        gqa_parallel=False[2024.11:]""",
    "_flash_attn_backward": f"""{_GRADIENTS} softmax_scale causal window_size[2024.11:]
        deterministic=False[2024.11:]""",
    "_flash_attn_varlen_forward": f"""q k v {_PACKING} softmax_scale causal
        block_table=None[2024.11:] window_size=(-1,-1)[2024.11:] seqused_q=None[2024.11:]
        seqused_k=None[2024.11:]""",
    "_flash_attn_varlen_backward": f"""{_GRADIENTS} {_PACKING} softmax_scale causal
        window_size[2024.11:] deterministic=False[2024.11:] seqused_q=None[2024.11:]
        seqused_k=None[2024.11:]""",
}

# `?` stands for `=None` from 2025.12.4, and for no default before.
_FA3_WINDOW = """window_size=(-1,-1)[:2025.12.4] window_size_left=-1[2025.12.4:]
    window_size_right=-1[2025.12.4:] sink_token_length=0[:2025.3.1]"""
FA3 = {
    "_flash_attn_forward": f"""q k v k_new? v_new? qv?[2025.2.7:] out[:2025.12.4] out_?[2025.12.4:]
        cu_seqlens_q? cu_seqlens_k? cu_seqlens_k_new? seqused_q? seqused_k? max_seqlen_q?
        max_seqlen_k? page_table? kv_batch_idx? leftpad_k? rotary_cos? rotary_sin?
        seqlens_rotary?[2025.3.21:] q_descale? k_descale? v_descale? softmax_scale?
        causal[:2025.12.4] causal=False[2025.12.4:] {_FA3_WINDOW} attention_chunk=0[2025.4.10:]
        softcap=0.0 rotary_interleaved=True scheduler_metadata=None[2025.3.15:] num_splits=1
        pack_gqa=None sm_margin=0""",
    "_flash_attn_backward": f"""dout q k v out softmax_lse cu_seqlens_q? cu_seqlens_k? sequed_q?
        sequed_k? max_seqlen_q? max_seqlen_k? dq? dk? dv? softmax_scale? causal[:2025.12.4]
        is_causal=False[2025.12.4:] {_FA3_WINDOW} softcap=0.0 deterministic=False sm_margin=0""",
}

FA4 = {
    "_flash_attn_fwd": """q k v qv=None[9:] cu_seqlens_q=None cu_seqlens_k=None seqused_q=None
        seqused_k=None max_seqlen_q=None[3:] max_seqlen_k=None[3:] min_seqlen_k=None[9:]
        page_table=None softmax_scale=None causal=False softcap=None window_size_left=None
        window_size_right=None learnable_sink=None m_block_size=128[:5] n_block_size=128[:5]
        tile_mn=None[5:] mma_pv_is_rs=None[5:] intra_wg_overlap=None[5:] num_threads=384[:39]
        num_splits=1[3:] pack_gqa=None _compute_capability=None[:3] _arch=None[3:]
        score_mod=None[3:] mask_mod=None[3:] block_sparse_tensors=None[3:] return_lse=False[3:]
        out=None[3:] lse=None[3:] aux_tensors=None[3:] aux_scalars=None[17:] q_descale=None[10:39]
        k_descale=None[10:39] v_descale=None[10:39] scales=None[39:] gather_kv_indices=None[9:]
        scheduler_metadata=None[25:] seqlen_k_per_split=None[25:]
        disable_scheduler_metadata=False[25:] gather_bwd_recompute_p=False[32:] *[39:]
        config=None[39:]""",
    "_flash_attn_bwd": """q k v out dout lse softmax_scale=None causal=False softcap=0.0
        window_size_left=None[3:] window_size_right=None[3:] m_block_size=64 n_block_size=128
        num_threads=256 pack_gqa=False[3:] num_stages_Q=2 num_stages_dO=2 SdP_swapAB=False
        dKV_swapAB=False dQ_swapAB=False AtomLayoutMSdP=2 AtomLayoutNdKV=2 AtomLayoutMdQ=2
        V_in_regs=False cu_seqlens_q=None[3:] cu_seqlens_k=None[3:] seqused_q=None[3:]
        seqused_k=None[3:] max_seqlen_q=None[3:] max_seqlen_k=None[3:] deterministic=False[3:]
        dq=None[3:] dk=None[3:] dv=None[3:] score_mod=None[3:] score_mod_bwd=None[3:]
        mask_mod=None[3:] aux_tensors=None[3:] aux_scalars=None[17:] block_sparse_tensors=None[3:]
        dlse=None[5:] learnable_sink=None[26:] *[39:] config=None[39:]""",
}


def words_at(history, revision):
    """The words of `history` that `revision` has."""
    now, words = Version(revision), []
    for word in history.split():
        text, first, end = re.fullmatch(r"(.+?)(?:\[([\d.]*):([\d.]*)\])?", word).groups()
        if Version(first or "0") <= now < Version(end or "9999"):
            words.append(text.replace("?", "=None" if now >= Version("2025.12.4") else ""))
    return words


def signatures_at(generation, revision):
    """Function name -> its parameters, as in a `def`."""
    histories = {2: FA2, 3: FA3, 4: FA4}[generation]
    if generation == 3 and Version(revision) < Version("2025"):
        histories = EARLY_FA3
    return {name: words_at(history, revision) for name, history in histories.items()}
