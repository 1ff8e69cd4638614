"""What users already rely on keeps working. Add to these facts, and never change one."""

import argparse
import ast
import inspect
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import pytest

from te_cp_attention import DotProductAttention, load_config
from te_cp_attention.tools.main import COMMANDS

ROOT = Path(__file__).parents[2]

ROWS = "*, seq_dim=0, cu_seqlens_padded=None, layout='zigzag'"
OFFSETS = "make_module, inputs, cu_seqlens=None, cu_seqlens_padded=None"
GROUP = "self, cp_group, cp_global_ranks=None, cp_stream=None"
FLASH = """*, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, dropout_p=0.0,
    alibi_slopes=None"""
# Each name under te_cp_attention, with its parameters, or None for an exception.
SIGNATURES = {
    "DotProductAttention": """num_attention_heads, kv_channels, num_gqa_groups=None,
        attention_dropout=0.0, qkv_format='sbhd', attn_mask_type='causal', window_size=None,
        bottom_right_diagonal=None, softcap=0.0, sequence_parallel=False, tp_size=1,
        get_rng_state_tracker=None, tp_group=None, layer_number=None, attention_type='self',
        cp_group=None, cp_global_ranks=None, cp_stream=None, cp_comm_type='auto',
        softmax_scale=None, softmax_type='vanilla', return_max_logit=False, name=None, *,
        backend='auto', deterministic=None, check_ranks=None, link_gb_per_s=None,
        follow_nvte=True""",
    "DotProductAttention.forward": """self, query_layer=None, key_layer=None, value_layer=None,
        attention_mask=None, qkv_format=None, cu_seqlens_q=None, cu_seqlens_kv=None,
        cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, max_seqlen_q=None, max_seqlen_kv=None,
        attn_mask_type=None, window_size=None, bottom_right_diagonal=None, softcap=None,
        checkpoint_core_attention=False, core_attention_bias_type='no_bias',
        core_attention_bias=None, alibi_slopes=None, fast_zero_fill=True, inference_params=None,
        pad_between_seqs=None, fp8_output=False, bf16_backward=False, num_splits=1, score_mod=None,
        score_mod_bprop=None, score_mod_tensors=None, score_mod_bprop_tensors=None, qkv_layer=None,
        kv_layer=None, qkv_interleave_dim=-3, thd_attention_policies=None,
        thd_attention_policy_dispatch='auto'""",
    "DotProductAttention.set_context_parallel_group": f"""{GROUP}, cp_comm_type='auto',
        load_balancing_strategy='dual_chunk_swap'""",
    "DotProductAttention.set_tensor_parallel_group": "self, tp_group",
    "DotProductAttention.reset_parameters": "self",
    "DotProductAttention.get_qkv_quantization_capabilities": "self",
    "shard": f"x, cp_size, cp_rank, {ROWS}",
    "unshard": f"parts, {ROWS}",
    "gather": f"x, cp_group, {ROWS}",
    "pad_packed": "x, cu_seqlens, cp_size, *, seq_dim=0, value=0, multiple=1",
    "load_config": "source",
    "config:Config": """enabled=True, backend=None, cp_comm_type=None, deterministic=None,
        check_ranks=None, link_gb_per_s=None""",
    "config:ConfigError": None,
    "comparison:compare": f"group, {OFFSETS}, *, layout='zigzag', baseline=None",
    "comparison:baseline_of": OFFSETS,
    "comparison:Inputs": "q, k, v, dout",
    "comparison:Baseline": "exact, without_cp",
    "comparison:Comparison": "errors",
    "comparison:Error": "tensor, measure, with_cp, without_cp, bound",
    "adapters.flash_attn:load": "module=None, version=None, *, rocm=None",
    "adapters.flash_attn:load_generation": "generation, version=None, *, rocm=None",
    "adapters.flash_attn:installed": "",
    "adapters.flash_attn:Adapter.forward": f"self, q, k, v, {FLASH}",
    "adapters.flash_attn:Adapter.backward": f"""self, dout, q, k, v, out, lse, rng_state=None,
        deterministic=False, {FLASH}""",
    "adapters.flash_attn:Adapter.why_not": "self, use=None, /, **fields",
    "adapters.flash_attn:Adapter.describe": "self",
    "adapters.flash_attn:Use": """capability=None, dtype=None, qk_dim=128, v_dim=128, heads=1,
        kv_heads=1, sequences=1, rows=1, keys=1, elements=0, varlen=False, causal=False,
        windowed=False, softcap=False, dropout=False, alibi=False, deterministic=False,
        needs_grad=True""",
    "adapters.flash_attn:Unavailable": None,
    "adapters.flash_attn:Unsupported": None,
    "integrations.megatron:enable": "config",
    "integrations.megatron:disable": "",
    "integrations.megatron:verify": "",
    "integrations.megatron:SwitchError": None,
    "integrations.megatron:layer_spec": "spec, config=None",
    "integrations.megatron:shard_packed_batch": """batch, cu_seqlens, cp_size, cp_rank, *,
        cu_seqlens_padded=None, pad_to=None, multiple=1, layout='zigzag'""",
    "integrations.megatron:CoreAttention": """config, layer_number, attn_mask_type, attention_type,
        attention_dropout=None, softmax_scale=None, k_channels=None, v_channels=None,
        num_splits=None, cp_comm_type=None, pg_collection=None, *, model_comm_pgs=None,
        settings=None""",
    "integrations.megatron:CoreAttention.forward": """self, query, key, value, attention_mask,
        attn_mask_type=None, attention_bias=None, packed_seq_params=None, num_splits=None,
        bf16_backward=None""",
    "integrations.megatron:CoreAttention.set_context_parallel_group": f"""{GROUP},
        cp_comm_type=None, load_balancing_strategy=None""",
    "integrations.bridge:process_config_with_overrides": """config, config_filepath=None,
        cli_overrides=None""",
    "integrations.nemo:with_cp_attention": "recipe, config",
    # Recipes that NeMo-Run has saved hold this name.
    "integrations.nemo:run_with_cp_attention": "entry_point, cp_attention, **arguments",
    "integrations.transformer_engine:swap_attention": "model, config=None",
    "integrations.transformers:register": "config=None",
    "integrations.transformers:set_context_parallel_group": "model, group",
    "integrations.transformers:shift_labels": """labels, position_ids=None, attention_mask=None, *,
        ignore_index=-100""",
}

BACKENDS = "--backend auto --backend fused --backend flash --backend sdpa"
SHAPES = """--config F --cp-size 2 --batch 2 --heads 4 --kv-heads 2 --head-size 8 --v-head-size 8
    --mask causal --mask no_mask --window 3 --layout zigzag --layout contiguous --dtype bf16
    --dtype fp16 --dtype fp32 --cp-comm-type auto --cp-comm-type p2p --cp-comm-type all_gather
    --cp-comm-type a2a --cp-comm-type a2a+p2p --a2a-size 2 --json"""
CHECK = f"{SHAPES} {BACKENDS} --softcap 1.5 --sinks --device cpu --device cuda --timeout 9"
LINES = [
    f"check {CHECK} --tokens 8",
    "check --documents 9,2x4",
    f"plan {SHAPES} --link-gb-per-s 45 --picture F --tokens 8",
    "plan --documents 9,2x4",
    "doctor --config F --json",
    f"bench --case X --other-shapes --link-gb-per-s 45 {BACKENDS} --auto-only --one-rank --json",
    "run --config F -m --module SCRIPT --its-own-flag",
]
BENCHMARKS = (
    "accuracy adapter_overhead kernels megatron_step memory planning plot replay without_cp"
)


def parameters_of(function):
    found = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in found]


@pytest.mark.parametrize("path", SIGNATURES)
def test_a_name_keeps_its_place_and_its_parameters(path):
    found = resolve_name(f"te_cp_attention{'.' if ':' in path else ':'}{path}")
    if SIGNATURES[path] is None:
        assert issubclass(found, Exception)
        return
    then = parameters_of(eval(f"lambda {' '.join(SIGNATURES[path].split())}: None"))
    now = parameters_of(found)
    names = {each.name for each in then}
    assert [each for each in now if each.name in names] == then
    # A new parameter is optional, and takes no position from an old one.
    positional = [each for each in then if each.kind <= each.POSITIONAL_OR_KEYWORD]
    assert now[: len(positional)] == positional
    assert all(each.default is not each.empty for each in now if each.name not in names)


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_command_takes_its_flags(line):
    (command, *words), parser = line.split(), argparse.ArgumentParser(allow_abbrev=False)
    COMMANDS[command].add_arguments(parser)
    parser.parse_args(words)


def test_the_script_and_the_module_start_the_commands():
    (script,) = re.findall(
        r'^te-cp-attention = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M
    )
    assert resolve_name(script)(["plan", "--tokens", "16"]) == 0
    command = [sys.executable, "-m", "te_cp_attention", "plan", "--tokens", "17"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "--tokens 17" in done.stderr


@pytest.mark.parametrize("name", BENCHMARKS.split())
def test_a_benchmark_finds_what_it_imports_of_ours(name):
    source = (ROOT / "benchmarks" / f"{name}.py").read_text()
    assert source.endswith('if __name__ == "__main__":\n    main()\n')
    # Only ours, since the other libraries are optional.
    for statement in ast.parse(source).body:
        if getattr(statement, "module", "").startswith(("te_cp_attention", "tests")):
            exec(ast.unparse(statement), {})


def test_the_yaml_keys(tmp_path):
    block = {"enabled": False, "backend": "flash", "cp_comm_type": "a2a+p2p"}
    block |= {"deterministic": True, "check_ranks": True, "link_gb_per_s": 45}
    (tmp_path / "cp.yaml").write_text(f"cp_attention: {block}")
    assert block.items() <= asdict(load_config(tmp_path / "cp.yaml")).items()


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
def test_the_checkpoint_keys(softmax_type):
    keys = ["softmax_offset"] * (softmax_type == "learnable") + ["_extra_state"]
    assert list(DotProductAttention(4, 8, softmax_type=softmax_type).state_dict()) == keys
