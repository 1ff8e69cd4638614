"""Any model type of transformers, with every kind of its layers, tiny widths and random weights."""

import copy
import re
from contextlib import suppress

import torch

VOCABULARY = 128
MOST_PARAMETERS = 80_000_000
DEPTHS = "num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth"
LAYER_LISTS = "layer_types", "indexer_types", "kv_sharing_modes", "no_rope_layers"

# The first pattern that matches a whole key of a config gives its value.
SIZES = {
    r".*vocab(_size.*)?": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|mlp_dim).*|d_ff|dff|n_inner|d_inner|dim_ff": 32,
    r"base_channels|latent_channels": 32,
    r"hidden_size_per_layer_input|.*lora_rank|index(er)?_head_dim": 16,
    r".*hidden_(size|dim).*|d_model|n_embd|d_embed|emb_dim|dim|.*embed(ding)?_(dim|size)": 64,
    r"word_embed_proj_dim|projection_dim|lru_width|share_expert_dim": 64,
    r".*(attention|key_value|kv)_heads|(kv_)?n_heads?|num_heads": 4,
    r"(global_|swa_|v_|swa_v_|attention_|qk_)?head_dim|d_head|d_kv|dim_head|kv_channels": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups|n_shared_experts": 1,
    r"linear_num_(key_|value_)?heads": 2,
    r"linear_(key_|value_)?head_dim|mamba_d_head|mamba_head_?dim": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"mamba_d_ssm": 128,
    r"image_size|mm_tokens_per_image": 16,
    r"patch_size": 4,
    r"(mamba_|ssm_)?(d_state|state_size|chunk_size)": 4,
    # Whatever sets in at some position must set in within the sweep's few tokens.
    r"sliding_window(_size)?|attention_window_size|window_size|attention_chunk_size": 6,
    r"index_topk|indexer_budget": 4,
    r"index_kpool|indexer_compress_ratio|index_block_size|index_topk_blocks": 2,
    # All of an indexer's heads must seldom be zero at once, since transformers breaks ties anyhow.
    r"index(er)?_n_heads": 24,
    r"floor_scale|original_max_position_embeddings": 4,
}

ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = {"rope_parameters": ROPE | {"mrope_section": [2, 3, 3]}}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
INDEXER = {"n_heads": 24, "kv_heads": 1, "head_dim": 16, "budget": 4, "compress_ratio": 2}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "eos_token_id": 9}
NGRAMS |= {"ngram_vocab_size_base": 50, "number_of_conv_states": 3}
POOLS = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}
GEMMA4_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
GEMMA4_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 4, "patch_size": 4}
GEMMA4_EMBEDDER = {"patch_size": 4, "pooling_kernel_size": 1, "mm_posemb_size": 9}
GEMMA4_EMBEDDER |= {"mm_embed_dim": 64, "output_proj_dims": 64}
DORY_LAYERS = ["sliding_attention", "mlp", "full_attention", "mlp"] * 2


def _layers(**lists):
    """Releases name a sparse layer differently, so the config may be left to list its own."""
    return {"layer_types": None, "num_hidden_layers": len(lists["mlp_layer_types"])} | lists


# Their defaults have a window in no layer, or in all.
WITH_OPTIONAL_WINDOWS = (
    r"qwen2(_moe|_vl_text|_5_vl_text|_5_omni_text)?|qwen3|cohere_compass_text"
    r"|dots1|laguna|mellum|ministral|smollm3|step3p5"
)
# Where a config's defaults are incomplete or do not survive shrinking, by model type.
CHANGES = {
    r"(qwen2.*|paddleocr|glm4v|glm_ocr).*_text": MROPE,
    r"glm4v_moe_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    r"ernie4_5_vl_moe_text": {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
    r"cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [3, 3, 2]}}
    },
    r"hunyuan_v.*|ministral": {"head_dim": 16},
    r"nemotron": {"num_key_value_heads": 4},
    r"mimo_v2_flash": {"num_key_value_heads": 2},
    r"deepseek_v2|dots1": EXPERTS,
    r"deepseek_ocr2_text": EXPERTS | {"mlp_layer_types": ["dense"] * 32},
    r"bamba": {"attn_layer_indices": [1]},
    r"granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    r"lfm2(_moe)?": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    r"mamba2": {"num_heads": 8},
    r"bailing_hybrid": {"kda_lower_bound": -0.1},  # Its decay has that bound in place of a rate.
    r"zamba2?": {"attention_hidden_size": 128, "attention_head_dim": 32},
    r"zaya": {"num_experts_per_tok": 1},
    r"step3p5": {"sliding_window": 6},
    r"blenderbot": {"encoder_layers": 24},
    r"xmod": {"default_language": "en_XX"},
    r"hunyuan_vl_text": {"rope_parameters": ROPE | {"mrope_section": [2] * 4}},
    r"qwen4.*_text": {f"indexer_{name}": size for name, size in INDEXER.items()},
    r"qwen4_(moe|exp)_text": NGRAMS,
    # Their defaults lack some kinds of layers.
    r"glm_moe_dsa|hy_v4(_vl_text)?|mistral_large4_text": _layers(
        indexer_types=["full", "shared", "full", "full"],
        mlp_layer_types=["dense", "sparse"] * 2,
    ),
    r"mistral_large4_text": {"kv_source_layers": [0, 0, 0, 3], "no_rope_layers": [1, 1, 1, 0]},
    r"glm5_next_text": _layers(
        indexer_types=["full", "full", "shared"],
        layer_types=["linear_attention", "full_attention", "full_attention"],
        mlp_layer_types=["dense", "sparse", "sparse"],
    ),
    r"dots3_note_text": {"per_layer_config": {1: {"kv_lora_rank": 24}}, "rope_parameters": None}
    | _layers(
        layer_types=["indexed_attention", "sliding_attention", "full_attention"],
        mlp_layer_types=["dense", "sparse", "sparse"],
    ),
    r"deepseek_v4": {"compress_rates": POOLS, "index_topk": 2, "num_key_value_heads": 1}
    | {"o_groups": 2, "head_dim": 32}
    | _layers(
        layer_types=["sliding_attention", *POOLS], mlp_layer_types=["hash_moe", "moe", "moe"]
    ),
    r"minimax_m3_vl_text": {"index_n_heads": 4}
    | {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}}
    | _layers(mlp_layer_types=["dense", "sparse"]),
    r"reformer": {"axial_pos_embds": False},
    r"xlstm": {"qk_dim_factor": 1.0},
    r"inkling_mm_model": {"vision_config": {"patch_size": 2}},
    r"gemma4": {"vision_config": GEMMA4_TOWER},
    r"gemma4_unified": {"vision_config": GEMMA4_EMBEDDER},
    r"llava_(next.*|onevision)": {"image_grid_pinpoints": [[16, 16]]},
    r"vipllava": {"vision_feature_layers": [-2, -1]},
    r"gemma4.*_text": {"use_bidirectional_attention": "vision"},
    r"llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 32}
    | {"projector_input_dim": 32, "projector_output_dim": 32},
    r"qwen2_5_(vl_vision|omni_vision_encoder)|exaone4_5_vision": {"window_size": 16},
    # At their default depth and scale, rounding grows to more than the sweep allows.
    r"dory": {"initializer_range": 0.3, "num_hidden_layers": 8, "n_recurrent_layers": 4}
    | {"n_input_layers": 2, "n_output_layers": 2, "layer_types": DORY_LAYERS},
    r"gemma3n_text": {"num_kv_shared_layers": 2},
    r"qwen.*_omni.*_thinker": {"vision_start_token_id": VOCABULARY - 40},
    r"kolibri1_1": {"index_num_heads": 1},
    r"hy_v4_vl_text": {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1]}},
    r"dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    r"dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    r"granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2"}
    | {"spatial_target_layers": [1] * 4},
    r"blip-2": {"image_token_index": VOCABULARY - 1, "num_query_tokens": 12},
    r"(qwen2_audio|audioflamingo3|voxtral)_encoder": {"max_source_positions": 16},
    r"(voxtral|glmasr)_encoder": {"intermediate_size": 256},  # They join four frames into one.
    r"granite_speech(_plus)?": {"window_size": 15},
    r"qwen3_asr_encoder|qwen.*_omni.*_audio_encoder": {"output_dim": 64},
    r"voxtral": {"audio_token_id": VOCABULARY - 1},
    r"fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "intermediate_size": 16}},
    r"fun_asr_nano_encoder": {"num_hidden_layers": 3, "num_timestamp_prediction_layers": 1},
    r"mimi": {"upsample_groups": 64, "num_filters": 2, "codebook_size": 16, "codebook_dim": 64},
    r"vibevoice_acoustic_tokenizer_(en|de)coder": {"num_filters": 2, "depths": [1] * 7}
    | {"vae_std": 0.0},
    r"musicflamingo": {"head_dim": 64},
    r"blt": {"num_hidden_layers": 32},
    r"dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    r"chameleon|emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
}


def _with_windows(settings):
    """In every other layer."""
    kinds, ropes = ("full_attention", "sliding_attention"), settings["rope_parameters"]
    changes = {"layer_types": [kinds[n % 2] for n in range(settings["num_hidden_layers"])]}
    changes |= {"use_sliding_window": True} if "use_sliding_window" in settings else {}
    if ropes and kinds[0] in ropes:
        changes["rope_parameters"] = {x: dict(ropes.get(x) or ropes[kinds[0]]) for x in kinds}
    return changes | {"sliding_window": 6}


def _shrunk(key, value):
    if isinstance(value, dict):
        shrunk = {name: _shrunk(str(name), each) for name, each in value.items()}
        for name in "_name_or_path", "output_attentions":  # DBRX cannot read its own.
            shrunk.pop(name, None)
        if "qk_rope_head_dim" in value and value.get("head_dim") == value["qk_rope_head_dim"]:
            shrunk["head_dim"] = shrunk["qk_rope_head_dim"]
        if "is_decoder" in value and not key:
            shrunk["is_decoder"] = True
        for pattern, changes in CHANGES.items():
            if re.fullmatch(pattern, value.get("model_type", "")):
                shrunk |= copy.deepcopy(changes)
        if re.fullmatch(WITH_OPTIONAL_WINDOWS, value.get("model_type", "")):
            shrunk |= _with_windows(shrunk)
        return shrunk
    if key == "mrope_section" and value:
        return [2, 3, 3] if len(value) == 3 else [2] * len(value)
    if key.endswith("aux_loss_coef"):  # so that a router's loss shows
        return 0.5
    if isinstance(value, list):
        return [_shrunk(key, each) for each in value]
    if type(value) is not int or value <= 0:
        return value
    if re.search(r"token_(id|index)$", key):
        return value if value < 3 else VOCABULARY - 1 - value % 29
    return next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), value)


def _shallow(settings, depth):
    """Lists with an entry for each layer are cut, and lists of layers' numbers are thinned."""
    cut = {k: _shallow(x, depth) if isinstance(x, dict) else x for k, x in settings.items()}
    for key in DEPTHS:
        if type(layers := settings.get(key)) is int and layers > depth:
            cut[key] = depth
            for name, x in settings.items():
                if isinstance(x, list) and len(x) == layers:
                    cut[name] = x[:depth]
                elif isinstance(x, list) and re.search("layers|layer_ind|indexes", name):
                    cut[name] = [n for n in x if type(n) is not int or n < depth]
    return cut


def _on_meta(kind, config):
    with torch.device("meta"):
        return _built(kind, config, "eager")


def _kinds_of_layers(kind, config):
    text = config.get_text_config()
    lists = ((name, getattr(text, name, None) or ()) for name in LAYER_LISTS)
    layers = {(name, x) for name, each in lists for x in each}
    return {*map(type, _on_meta(kind, config).modules()), *layers}


def tiny_configs(kind, model_type):
    """The shallowest that keeps every kind of layer, then one of the default depth."""
    from transformers import CONFIG_MAPPING

    default = CONFIG_MAPPING[model_type]()
    if kind.config_class is type(default.get_text_config()):  # A vision-language model's text half
        default = default.get_text_config()
    settings = _shrunk("", default.to_dict())
    deep = type(default).from_dict(copy.deepcopy(settings))
    with suppress(Exception):  # Building the deep one will say why.
        wanted = _kinds_of_layers(kind, deep)
        for depth in 2, 4, 6, 12:
            with suppress(Exception):
                config = type(default).from_dict(_shallow(copy.deepcopy(settings), depth))
                if _kinds_of_layers(kind, config) >= wanted:
                    yield config
                    break
    yield deep


def _built(kind, config, implementation):
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return kind._from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()


def tiny_model(kind, config, implementation):
    count = sum(each.numel() for each in _on_meta(kind, config).parameters())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count} parameters")
    torch.manual_seed(0)
    model = _built(kind, config, implementation)
    for weight in model.parameters():  # Many start at zero, which would hide their layer.
        noise = 0.7 * weight.size(-1) ** -0.5 if weight.dim() > 1 else 0.1
        weight.data.add_(torch.randn_like(weight), alpha=noise)
    return with_slow_decay(model)


def with_slow_decay(model):
    """A state then lasts for tens of tokens. At the default rates, a lost one would not show."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.copy_(torch.linspace(-4, -2.5, weight.numel()).view_as(weight))
        if name.endswith("dt_bias"):
            weight.data.copy_(torch.linspace(-0.5, 0.5, weight.numel()).view_as(weight))
    return model
