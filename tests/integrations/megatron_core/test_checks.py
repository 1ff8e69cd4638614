"""Report the checks that `runner.py` runs inside real Megatron ranks, release by release."""

import functools
import importlib.metadata
import json
import subprocess
import sys

import pytest

from tests.support.megatron_core.releases import ROOT, environment, small_packages, wheel
from tests.support.megatron_core.runner import WORLD_SIZE, check_names

NEWEST = "0.21.0"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
EVERY_RELEASE = ["switch_checks", "family_checks"]
RECENT = ["batch_checks", "call_checks", "construction_checks", "model_checks", "spec_checks"]
RECENT += ["layout_checks", "layout_refusal_checks", "mask_checks", "other_attention_checks"]
RECENT += ["whole_row_checks", "travel_checks", "reset_mask_checks"]
LAYOUTS = ["layout_checks", "whole_row_checks", "switch_checks"]
HYBRIDS = ["hybrid_checks", "hybrid_refusal_checks"]
SPARSE = ["sparse_checks", "sparse_refusal_checks"]
STEPS = ["dealing_checks", "dealing_refusal_checks", "ahead_checks"]
# Variations of a check that runs by default.
LONG = {
    "layout_checks.check_four_ranks_with_a_window_and_a_batch_from_a_loaders_worker",
    "layout_checks.check_learned_positions",
    "layout_checks.check_dealing_batches_that_our_helper_cut_in_the_iterator",
    "layout_checks.check_the_contiguous_layout_is_followed_too",
    "layout_checks.check_dense_batches_of_a_length_that_zigzag_could_not_cut",
    "layout_checks.check_the_experts_auxiliary_loss_is_as_in_zigzag",
    "layout_checks.check_two_interleaved_ranks_with_batched_messages_are_right_or_refused",
    "whole_row_checks.check_rows_that_were_cut_and_then_joined",
    "whole_row_checks.check_latent_attention_and_experts",
}
# Each of these takes a few seconds, and the default ones reach every mixer and both models.
LONG |= {name for module in HYBRIDS for name in check_names(module)} - {
    "hybrid_checks.check_all_three_mixers_on_more_ranks_than_they_have_heads",
    "hybrid_checks.check_a_gpt_with_gated_delta_layers_a_pipeline_and_recompute",
    "hybrid_checks.check_dense_batches_of_two_rows",
    "hybrid_refusal_checks.check_settings_that_ask_for_other_kernels",
    "hybrid_refusal_checks.check_other_mixers",
    "hybrid_refusal_checks.check_a_caller_that_slices_zigzag_itself",
    "hybrid_refusal_checks.check_masks_other_than_causal_documents",
}
LONG |= {name for module in SPARSE for name in check_names(module)} - {
    "sparse_checks.check_the_balanced_layout_on_four_ranks",
    "sparse_checks.check_zigzag_with_the_dense_loss_and_yarn",
    "sparse_checks.check_shared_keys_with_a_pipeline_and_recompute",
    "sparse_refusal_checks.check_deepseek_v4_and_the_gqa_form",
    "sparse_refusal_checks.check_a_batch_that_was_cut_before_the_model_was_built",
}
LONG |= {name for module in STEPS for name in check_names(module)} - {
    "dealing_checks.check_two_replicas_with_cp",
    "dealing_checks.check_two_replicas_with_a_pipeline",
    "dealing_refusal_checks.check_settings_that_would_train_differently",
    "dealing_refusal_checks.check_the_key_is_never_ignored",
    "ahead_checks.check_a_new_pack_is_neither_read_back_nor_planned_in_a_layer",
    "ahead_checks.check_a_script_that_replaces_offsets_late_keeps_its_own",
}
# Each release of megatron-core, its checks, and the frameworks that are built on it.
SUITES = {
    "installed": ([*RECENT, *EVERY_RELEASE], {}),
    NEWEST: (
        [*RECENT, *EVERY_RELEASE, *HYBRIDS, *SPARSE, *STEPS, "bridge_checks"],
        {"megatron-bridge": "0.8.0"},
    ),
    "0.20.1": (LAYOUTS, {}),
    **dict.fromkeys(("0.19.2", "0.18.2", "0.17.1"), ([*LAYOUTS, "validation_checks"], {})),
    "0.14.0": ([*EVERY_RELEASE, "nemo2_checks"], {"nemo-toolkit": "2.5.3", "nemo-run": "0.11.1"}),
    "0.12.3": ([*EVERY_RELEASE, "nemo1_checks"], {"nemo-toolkit": "2.3.2"}),
}


def marks_of(release, name):
    """By default a check runs on the newest release only, and NeMo 2's on the one that it needs."""
    is_long = name in LONG or (release != NEWEST and not name.startswith("nemo2_checks."))
    return [pytest.mark.xdist_group(release), *[pytest.mark.long] * is_long]


CASES = [
    pytest.param(release, name, marks=marks_of(release, name))
    for release, (modules, _) in SUITES.items()
    for module in modules
    for name in check_names(module)
]


@functools.cache
def run_suite(release, session):
    """One launch serves all of a release's checks that this session has selected."""
    asked = [item.callspec.params for item in session.items if item.function is test_in_megatron]
    names = [each["name"] for each in asked if each["release"] == release]
    _, frameworks = SUITES[release]
    folders = [] if release == "installed" else [wheel("megatron-core", release)]
    folders += [small_packages(), *(wheel(name, version) for name, version in frameworks.items())]
    command = [sys.executable, "-m", "tests.support.megatron_core.runner", *names]
    with subprocess.Popen(command, cwd=ROOT, env=environment(*folders), **PIPES) as runner:
        try:
            return runner.communicate(timeout=500)
        except subprocess.TimeoutExpired:  # the checks before the one that hung still count
            runner.kill()
            return runner.communicate()


@pytest.mark.parametrize(("release", "name"), CASES)
def test_in_megatron(request, release, name):
    stdout, stderr = run_suite(release, request.session)
    lines = [json.loads(line) for line in stdout.splitlines() if line.startswith('{"check"')]
    outcomes = [outcome for outcome in lines if outcome["check"] == name]
    for outcome in outcomes:
        if outcome["failure"]:
            pytest.fail(outcome["failure"], pytrace=False)
    assert len(outcomes) == WORLD_SIZE, stderr[-3000:]
    version = importlib.metadata.version("megatron-core") if release == "installed" else release
    assert outcomes[0]["version"].startswith(version)
    if outcomes[0]["skipped"]:
        assert release != NEWEST, outcomes[0]["skipped"]
        pytest.skip(outcomes[0]["skipped"])


def test_importing_the_integration_leaves_megatron_and_torch_alone():
    program = (
        "import sys, torch\n"
        "owners = (torch, torch.cuda, torch.Tensor)\n"
        "before = [dict(vars(owner)) for owner in owners]\n"
        "import te_cp_attention.integrations.megatron\n"
        "assert 'megatron' not in sys.modules\n"
        "for owner, old in zip(owners, before):\n"
        "    for name in filter(lambda name: name[0] != '_' and callable(old[name]), old):\n"
        "        assert vars(owner)[name] is old[name], name\n"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)
