"""The doctor, check and plan commands, and the generated support page."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from te_cp_attention import DotProductAttention, shard
from te_cp_attention.config import Config
from te_cp_attention.mixers.kernels import chain_torch
from te_cp_attention.mixers.sparse import fetching
from te_cp_attention.runtime.operator import _Attend
from te_cp_attention.tools import check, doctor, picture, plan, survey
from te_cp_attention.tools.layers import layer_for, pack_arguments, random_inputs
from te_cp_attention.tools.main import main
from te_cp_attention.tools.options import workload_of
from tests.support import support_page
from tests.support.flash.pretend_gpu import SM90, pretend_gpu
from tests.support.flash.stand_in_kernels import Build
from tests.support.patterns import dense_documents, dense_intervals, dense_tree
from tests.support.snippets import run_snippet
from tests.support.sweeps import long

ROOT = Path(__file__).parents[2]
SMALL = "--heads 4 --kv-heads 2 --head-size 16"


def python(*arguments, path=()):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (*path, ROOT)))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)


def options_of(command, line):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(line.split())


@pytest.mark.usefixtures("target")  # It surveys the GPU, if there is one.
@pytest.mark.long
def test_doctor_survives_libraries_that_print_raise_and_crash(tmp_path):
    (tmp_path / "flash_attn.py").write_text("print('hello'); raise OSError('undefined symbol: x')")
    (tmp_path / "transformer_engine.py").write_text("import os; os.kill(os.getpid(), 9)")
    config = tmp_path / "recipe.yaml"
    config.write_text("cp_attention:\n  backend: SDPA\n  deterministic: yes\n")
    done = python("-m", "te_cp_attention", "doctor", "--json", "--config", config, path=[tmp_path])
    report = json.loads(done.stdout)
    assert done.returncode == 0 and report["versions"]["torch"] == torch.__version__
    assert "undefined symbol: x" in report["flash_attn"]["flash-attn-2"]["reason"]
    assert "ends the process with exit code -9" in report["transformer_engine"]["reason"]
    assert (report["config"]["backend"], report["config"]["deterministic"]) == ("sdpa", True)
    assert "excluded by backend='sdpa'" in report["backends"]["fused"]["cudnn"]["causal"]
    assert report["chosen"]["ALiBi"] == "torch-blockwise"
    assert report["mixers"]["mamba2"]["kernel"] == (
        "triton" if report["hardware"]["gpus"] else "torch"
    )


def test_doctor_shows_flash_attns_signature_and_what_it_cannot_run():
    with (
        pretend_gpu("generated", Build(2, "2.6.3")),
        patch.object(survey, "hardware_of", lambda device: SM90),
    ):
        report = survey._survey(Config(backend="flash"))
    assert report["chosen"]["softcap"] == "flash-attn-2" and report["chosen"]["bias"] is None
    text = " ".join(doctor._text({**report, "config": {}}).split())
    assert re.search(r"varlen_backward: \S*\(dout, .*?softcap", text)
    assert "not max logit: flash-attn cannot return the largest logit" in text


def checked(place, line, fault=None):
    task, backward = check.task_of(options_of(check, line), 4), _Attend.backward

    def faulty(ctx, *grads):
        found = backward(ctx, *grads)
        is_sharded = ctx.ranks.size > 1
        if fault == "one token on one rank" and is_sharded and place.rank == 3:
            found[1][-1] *= 0.5
        elif fault == "NaN" and is_sharded and place.rank == 3:
            found[1][0] = torch.nan
        elif fault == "with and without CP" and found[1].element_size() == 2:
            found[1].mul_(1.5)
        return found

    with patch.object(_Attend, "backward", staticmethod(faulty)):
        return check.check_on_rank(task)


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("--tokens 64 --batch 2 --sinks --v-head-size 8", 3 * 5),
        ("--cp-size 2 --documents 30,2x7 --mask no_mask --window 5 --layout contiguous", 2 * 4),
        ("--tokens 64 --dtype fp32 --softcap 2 --cp-comm-type a2a+p2p", 3),
        ("--documents 61,1,5x7,2 --window 9 --layout balanced", 5),
        ("--tokens 36 --batch 2 --layout balanced --cp-comm-type p2p", 2),
    ],
)
def test_check_passes_for_every_strategy_and_group(ranks, target, line, count):
    outcomes = ranks.run(4, checked, f"{SMALL} --device {target.device} {line}")[0]
    assert [each.comparison.passed for each in outcomes] == [True] * count


def checked_mixer(place, line, loses_states):
    def forgetting(walk, jobs, first, states, run=chain_torch.run):
        run(walk, jobs, None, states)

    with patch.object(chain_torch, "run", forgetting if loses_states else chain_torch.run):
        return check.check_on_rank(check.task_of(options_of(check, line), 4))


@pytest.mark.cpu
@pytest.mark.parametrize("mixer", ["gated-delta", long("kda"), long("mamba2")])
@pytest.mark.parametrize("loses_states", [False, True])
def test_check_covers_a_mixer_and_finds_a_lost_state(ranks, mixer, loses_states):
    line = f"{SMALL} --device cpu --documents 40,3,5 --mixer {mixer}"
    outcomes = ranks.run(4, checked_mixer, line, loses_states)[0]
    found = [(each.comm_type, each.comparison.passed) for each in outcomes]
    assert found == [("states", not loses_states), ("heads", True)] * 2


def checked_sparse(place, line, loses_keys):
    def losing(dslots, keys, group, post=fetching.post_gradient):
        return post(0 * dslots if group and place.rank == 1 else dslots, keys, group)

    with patch.object(fetching, "post_gradient", losing if loses_keys else fetching.post_gradient):
        return check.check_on_rank(check.task_of(options_of(check, line), 4))


@pytest.mark.cpu
@pytest.mark.parametrize("loses_keys", [False, True])
def test_check_covers_sparse_attention_and_finds_a_lost_gradient(ranks, loses_keys):
    line = "--device cpu --heads 2 --head-size 8 --documents 40,3,5 --sparse 6"
    outcomes = ranks.run(4, checked_sparse, line, loses_keys)[0]
    found = [(each.comm_type, each.comparison.passed) for each in outcomes]
    assert found == [("zigzag", not loses_keys), ("balanced", not loses_keys)]


@pytest.mark.parametrize("instead", ["--mixer kda", "--sparse 8"])
@pytest.mark.parametrize("option", ["--window 4", "--mask no_mask", "--cp-comm-type p2p"])
def test_check_refuses_an_option_of_dense_attention_beside_another_layer(instead, option, capsys):
    assert main(["check", *instead.split(), *option.split()]) == 2
    assert f"{option.split()[0]} " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "layouts"),
    [
        ("", "zigzag zigzag balanced"),
        ("--documents 30,7", "zigzag balanced"),
        ("--layout zigzag", "zigzag zigzag"),
        ("--layout balanced", "balanced balanced"),
    ],
)
def test_check_covers_the_named_layout_or_else_zigzag_and_balanced(line, layouts):
    cases = check.task_of(options_of(check, f"--device cpu {line}"), 4).cases
    assert [case.layout for case in cases] == layouts.split()


def ranks_of_documents(workload):
    """How many ranks hold real tokens of each, as `shard` deals them."""
    size, offsets, lengths = workload.cp_size, workload.offsets(), workload.documents()
    numbers = torch.full([workload.tokens], len(lengths))
    for number, length in enumerate(lengths):
        numbers[offsets[number] : offsets[number] + length] = number
    how = {"cu_seqlens_padded": offsets, "layout": workload.layout}
    held = torch.cat([shard(numbers, size, rank, **how).unique() for rank in range(size)])
    return held.bincount()[: len(lengths)]


@pytest.mark.parametrize("size", [2, 3, 8])
def test_checks_balanced_pack_has_no_padding_and_both_whole_and_cut_documents(size):
    pack = check.task_of(options_of(check, "--device cpu"), size).cases[-1]
    spread, lengths = ranks_of_documents(pack), torch.tensor(pack.lengths)
    assert pack.tokens == lengths.sum() and lengths.min() == 1
    assert (spread > 1).any() and (spread[lengths > 2 * size] == 1).any()


@pytest.mark.parametrize("fault", ["one token on one rank", "NaN", "with and without CP"])
def test_check_finds_a_planted_fault_and_only_that(ranks, target, fault):
    line = f"{SMALL} --device {target.device} --documents 400,2x56"
    line += " --cp-comm-type p2p --mask no_mask"
    outcomes = ranks.run(4, checked, line, fault)[0]
    assert [each.case.layout for each in outcomes] == ["zigzag", "balanced"]
    for each in outcomes:
        assert {error.tensor for error in each.comparison.errors if not error.passed} == {"dk"}


def documented_comparison(place, device):
    run_snippet("commands.md", "compare(", cp_group=place.group, device=device)


def test_the_documented_comparison_passes(ranks, target):
    ranks.run(2, documented_comparison, target.device)


FAULTY = """
import os, sys
from te_cp_attention.tools.main import main
from te_cp_attention.runtime.operator import _Attend

backward = _Attend.backward

def faulty(ctx, *grads):
    found = backward(ctx, *grads)
    if ctx.ranks.rank == 1:
        {fault}
    return found

_Attend.backward = staticmethod(faulty)
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("found[2].mul_(1.1)", r"MISMATCH.*dv \(overall\) is off by.*FAILED: 2 of 2"),
        long("os.kill(os.getpid(), 9)", "rank 1 of the run died with SIGKILL"),
    ],
    ids=["mismatch", "crash"],
)
def test_check_alone_exits_with_1(tmp_path, target, fault, words):
    (script := tmp_path / "faulty.py").write_text(FAULTY.format(fault=fault))
    line = f"check {SMALL} --device {target.device} --cp-size 2 --documents 32 --cp-comm-type p2p"
    done = python(script, *line.split())
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(words, done.stdout + done.stderr, re.DOTALL)


@pytest.mark.long
def test_check_under_torchrun_follows_the_config(tmp_path, target):
    (config := tmp_path / "recipe.yaml").write_text("cp_attention: {cp_comm_type: [a2a, p2p, a2a]}")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    line = f"{launch} -m te_cp_attention check {SMALL} --device {target.device} --json --config"
    done = python(*line.split(), config)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and [c["cp_comm_type"] for c in report["cases"]] == ["a2a", "p2p"] * 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("check --cp-size 1", "at least 2 ranks"),
        ("check --cp-size 3 --cp-comm-type a2a+p2p", "--a2a-size 2 must divide --cp-size 3"),
        ("plan --tokens 1000", "multiple of 16 .* Try 1008"),
        ("plan --heads 6 --kv-heads 4", "--kv-heads 4 must divide --heads 6"),
        ("plan --documents 8 --batch 2", "--batch 2 is for --tokens"),
        ("plan --documents 8,x", "'x' is no length"),
        ("plan --documents 999999x8", "at most 262144 documents"),
        ("plan --tokens 99999999999999999999", "too many"),
        ("plan --a2a-size 2", "needs --cp-comm-type a2a"),
        ("plan --link-gb-per-s nan", "must be a number above 0"),
        ("plan --tokens 16 --picture no/such/folder.png", "cannot be written"),
        ("doctor --config no-such.yaml", "no-such.yaml"),
        ("bench --rounds 0", "--rounds: '0' must be a whole number above 0"),
        ("bench --link-gb-per-s inf", "must be a number above 0"),
    ],
)
def test_bad_options_exit_with_2_and_say_why(capsys, line, words):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(line.split()))
    assert re.search(words, capsys.readouterr().err)


def planned(capsys, line):
    assert main(["plan", "--json", *line.split()]) == 0
    return json.loads(capsys.readouterr().out)


def sent_and_saved(place, line):
    """The bytes that one real forward and backward send to other ranks, and save between them."""
    options = options_of(check, line)
    task, sent, saved, send = check.task_of(options, 4), [], [], dist.all_to_all_single
    case, group = task.cases[0], place.pair if options.cp_comm_type == "a2a+p2p" else place.group

    def counted(arrived, message, output_split_sizes=None, input_split_sizes=None, **options):
        size, rank = options["group"].size(), options["group"].rank()
        kept = input_split_sizes[rank] if input_split_sizes else len(message) // size
        sent.append(message[kept:].nbytes)
        return send(arrived, message, output_split_sizes, input_split_sizes, **options)

    module = layer_for(case, group, options.cp_comm_type)
    module.check_ranks = False  # A plan leaves out the few bytes of the fingerprints.
    q, k, v, dout = (x.requires_grad_() for x in random_inputs(case, 4, task.device))
    with patch.object(dist, "all_to_all_single", counted):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            out = module(q, k, v, **pack_arguments(case, 0, task.device))
        out.backward(dout.flatten(-2))
    return sum(sent), sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}.values()
    )


@pytest.mark.parametrize("comm_type", ["p2p", "a2a", "a2a+p2p"])
@pytest.mark.parametrize(
    ("line", "lengths", "window"),
    [
        ("--tokens 64 --batch 2", [64, 64], 64),
        ("--documents 70,9 --window 6", [70, 9], 7),
        ("--documents 50,9,3x7 --layout balanced", [50, 9, 7, 7, 7], 50),
    ],
)
def test_plan_counts_what_a_real_run_does(ranks, target, capsys, comm_type, line, lengths, window):
    line = f"{SMALL} --cp-size 4 --cp-comm-type {comm_type} {line}"
    loads = planned(capsys, line)["plans"][0]["ranks"]
    visible = sum(min(row + 1, window) for length in lengths for row in range(length))
    assert sum(load["pairs"] for load in loads) == 4 * visible
    real = ranks.run(4, sent_and_saved, f"{line} --device {target.device}")
    assert [(load["sent_bytes"], load["saved_bytes"]) for load in loads] == real


def test_plan_takes_the_cheapest_candidate_and_follows_the_link(capsys):
    line = "--tokens 131072 --heads 32 --kv-heads 32 --window 512 --link-gb-per-s"
    reports = [planned(capsys, f"{line} 1"), planned(capsys, "--documents 512x128 --kv-heads 32")]
    for report in reports:
        cheapest = min(report["auto"], key=lambda candidate: candidate["ms"])
        assert report["plans"][0]["strategy"] == cheapest["strategy"]
    assert reports[0]["plans"][0]["strategy"].startswith("fetch the needed keys")
    assert planned(capsys, f"{line} 900")["auto"][0]["ms"] < reports[0]["auto"][0]["ms"]


@pytest.mark.parametrize("layout", ["balanced", "contiguous"])
def test_plan_sets_a_pack_beside_the_same_documents_in_zigzag(capsys, layout):
    line = "--documents 9000,1,64x501 --cp-size 4 --link-gb-per-s 45"
    beside = planned(capsys, f"{line} --layout {layout} --cp-comm-type p2p")["beside_zigzag"]
    own, zigzag = beside["layouts"]
    assert (own["layout"], own["padding"], zigzag["padding"]) == (layout, 3, 7 + 64 * 3)
    assert beside["gain"] == zigzag["ms"] / own["ms"]
    for summary in own, zigzag:
        alone = planned(capsys, f"{line} --layout {summary['layout']}")
        loads = alone["plans"][0]["ranks"]
        assert summary["ms"] == alone["auto"][0]["ms"]
        assert summary["most_sent_bytes"] == max(load["sent_bytes"] for load in loads)
        workload = workload_of(options_of(plan, line), summary["layout"], 4, 0, 4)
        assert summary["cut_documents"] == (ranks_of_documents(workload) > 1).sum()


def test_plan_shows_a_gain_where_no_document_is_cut(capsys):
    line = "--documents 64x1001 --layout balanced"
    report = planned(capsys, line)
    assert [candidate["strategy"] for candidate in report["auto"]] == ["no exchange"]
    beside = report["beside_zigzag"]
    own = beside["layouts"][0]
    assert (own["cut_documents"], own["most_sent_bytes"], own["most_work"]) == (0, 0, 1)
    assert beside["gain"] > 1 and main(["plan", *line.split()]) == 0
    assert f"balanced is {beside['gain']:.2f} times as fast as zigzag" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["--tokens 72", "--documents 9,5 --cp-size 1"])
def test_plan_compares_only_a_sharded_pack(capsys, line):
    assert planned(capsys, f"{line} --layout balanced")["beside_zigzag"] is None


@pytest.mark.parametrize("layout", ["zigzag", "contiguous", "balanced"])
def test_the_picture_shows_the_modules_mask_and_shards_owners(layout):
    options = options_of(plan, "--documents 13,8 --window 3")
    workload = workload_of(options, layout, 2, 0, 4)
    owner, pairs = picture.coloured_mask(plan.problem_of(workload))
    tokens, offsets = torch.arange(workload.tokens), torch.tensor(workload.offsets())
    for rank in range(2):
        held = shard(tokens, 2, rank, cu_seqlens_padded=offsets, layout=layout)
        assert np.flatnonzero(owner == rank).tolist() == held.tolist()
    one_hot, real = torch.eye(workload.tokens)[:, None], torch.tensor([0, 13, 21])
    module = DotProductAttention(1, workload.tokens, None, 0, "thd", "padding_causal", (3, 0))
    weights = module(one_hot, one_hot, one_hot, None, None, real, real, offsets, offsets)
    assert np.array_equal(pairs, np.where(weights > 0, owner[:, None], picture.NOBODY))


def _earlier_blocks(tmp_path):
    query = np.arange(24)[None]
    starts, stops = 0 * query, query - query % 6
    np.savez(tmp_path / "mask.npz", starts=starts, stops=stops)
    return dense_intervals(starts, stops)


@pytest.mark.parametrize(
    ("line", "dense"),
    [
        (
            "--documents 13,8 --spans 2:9,17:20 --chunk 6 --sink-tokens 1",
            lambda _: dense_documents(
                [0, 13, 21], [0, 16, 24], True, None, [(2, 9), (17, 20)], 6, 1
            ),
        ),
        (
            "--documents 9,3x5 --parents root,3x0 --window 7 --layout balanced",
            lambda _: dense_tree([9, 5, 5, 5], [-1, 0, 0, 0], (7, 0)),
        ),
        ("--intervals mask.npz", _earlier_blocks),
    ],
)
def test_plan_takes_and_draws_any_mask(tmp_path, monkeypatch, capsys, line, dense):
    monkeypatch.chdir(tmp_path)
    seen = dense(tmp_path)
    with patch.object(plan, "draw", wraps=plan.draw) as draw:
        report = planned(capsys, f"{line} --cp-size 2 --picture mask.png")
    owner, pairs = picture.coloured_mask(draw.call_args.args[0])
    assert np.array_equal(pairs, np.where(seen, owner[:, None], picture.NOBODY))
    assert len(report["plans"][0]["ranks"]) == 2 and (tmp_path / "mask.png").stat().st_size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--documents 16,16 --spans 9:20", "across two documents"),
        ("--documents 16,16 --parents root", "--parents has 1 entries"),
        ("--documents 16,16 --parents 1,root", "must come earlier"),
        ("--documents 16,16 --parents root,0 --chunk 4", "Leave --chunk out"),
        ("--parents root", "needs --documents"),
        ("--intervals absent.npz", "absent.npz cannot be read"),
    ],
)
def test_plan_explains_a_bad_mask(capsys, line, message):
    assert main(["plan", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_documented_plans_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "commands.md").read_text()
    for line in re.findall(r"^te-cp-attention (plan .*)", page, re.MULTILINE):
        assert main(shlex.split(line, comments=True)) == 0
    assert "auto takes the first" in capsys.readouterr().out
    for name in "zigzag.png", "balanced.png":
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def documented_balanced_layer(place, device):
    names = run_snippet("interface.md", '"balanced"', cp_group=place.group, device=device)
    whole, cu_seqlens = names["qkv"], names["cu_seqlens"]
    names["attention"].set_context_parallel_group(None)
    alone = names["attention"](*whole, cu_seqlens_q=cu_seqlens, cu_seqlens_kv=cu_seqlens)
    torch.testing.assert_close(names["whole"], alone, atol=1e-4, rtol=1e-4)


def test_the_documented_balanced_layout_works(ranks, target):
    ranks.run(2, documented_balanced_layer, target.device)


def test_the_support_page_is_current():
    stale = "docs/support.md is stale. Regenerate it with: python -m tests.support.support_page"
    assert support_page.PAGE.read_text() == support_page.page(), stale
