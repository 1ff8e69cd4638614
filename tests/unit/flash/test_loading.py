"""What is installed, which version it is, and releases that do not exist yet."""

import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from te_cp_attention.adapters import flash_attn
from tests.support.flash.calls import Call, check
from tests.support.flash.releases import only_installed, real_layer
from tests.support.flash.stand_in_modules import stand_in_module


def invented(edit, generation=2, revision="2.8.4"):
    return flash_attn.load(stand_in_module(generation, revision, edit=edit, operators=False))


def renamed(old, new, only=""):
    def edit(function, parameters):
        return [word.replace(old, new) if only in function else word for word in parameters]

    return edit


def test_load_finds_the_installed_release_and_reads_through_its_operators():
    with real_layer("2.8.3"):
        adapter = flash_attn.load()
        check(adapter, Call(causal=True))
    described = json.loads(json.dumps(adapter.describe()))
    assert (described["generation"], described["version"]) == (2, "2.8.3")
    assert "window_size_left=..., " in described["signatures"]["varlen_forward"]
    assert "tall_window" in described["quirks"] and "top_left_causal" not in described["quirks"]


def test_a_bare_torch_operator_is_read_too():
    with real_layer("2.7.4.post1") as module:
        names = ("_flash_attn_forward", "_flash_attn_backward")
        bare = SimpleNamespace(**{name: getattr(module, f"_wrapped{name}") for name in names})
        check(flash_attn.load(bare), Call(window=(3, 1)))


def test_every_generation_is_listed_with_its_adapter_or_its_reason():
    modules = {"flash_attn_interface": stand_in_module(3, "2025.1")}
    modules["flash_attn.cute.interface"] = stand_in_module(4, "43")
    with only_installed(modules=modules):
        found = flash_attn.installed()
        assert flash_attn.load().generation == 3
    assert found[2] == "flash-attn is not installed."
    assert (found[3].generation, found[4].generation) == (3, 4)


def test_nothing_installed_raises_with_every_reason():
    reasons = "flash-attn is not.*flash-attn-3 is not.*flash-attn-4 is not"
    with only_installed(), pytest.raises(flash_attn.Unavailable, match=reasons):
        flash_attn.load()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('undefined symbol')", "OSError: undefined symbol"),
        ("import flash_attn_2_cuda_absent", "No module named 'flash_attn_2_cuda_absent'"),
        ("", "neither _flash_attn_forward nor _flash_attn_fwd"),
    ],
)
def test_a_broken_install_is_a_reason(tmp_path, source, reason):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").touch()
    (tmp_path / "flash_attn" / "flash_attn_interface.py").write_text(source)
    with only_installed(tmp_path):
        assert reason in flash_attn.installed()[2]


def test_importing_the_backend_does_not_import_flash_attn(tmp_path):
    (tmp_path / "flash_attn.py").write_text("raise SystemExit('imported')")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
    program += "import te_cp_attention.backends.flash"
    root = __file__.rpartition("tests")[0]
    subprocess.run([sys.executable, "-c", program], check=True, cwd=root)


def test_the_preview_inside_2_8_3_is_not_taken_for_fa4():
    with only_installed(modules={"flash_attn.cute.interface": stand_in_module(4, "0")}):
        assert "preview" in flash_attn.installed()[4]


def test_fa4_gets_its_version_from_the_metadata(tmp_path):
    info = tmp_path / "flash_attn_4-4.0.0b26.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: flash-attn-4\nVersion: 4.0.0b26\n")
    module = stand_in_module(4, "26")
    module.__name__ = "flash_attn.cute.interface"
    modules = {module.__name__: module, "flash_attn.cute": SimpleNamespace(__version__="0.0.0")}
    with only_installed(tmp_path, modules):
        assert flash_attn.load_generation(4).describe()["version"] == "4.0.0b26"


@pytest.mark.parametrize("version", ["2.8.3", "2.8.3.post1", "2.8.4+vendor", "2.8.4.post1"])
def test_builds_of_known_releases_load_without_a_warning(version):
    module = stand_in_module(2, "2.7.3")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        adapter = flash_attn.load(module, version)
    check(adapter, Call(causal=True))


@pytest.mark.parametrize("release", [(2, "2.8.4", "2.9.0"), (4, "43", "4.0.0b99")], ids=str)
def test_a_newer_release_runs_and_warns_once(release):
    module = stand_in_module(*release[:2])
    with pytest.warns(UserWarning, match="newer than") as caught:
        flash_attn.load(module, release[2])
        adapter = flash_attn.load(module, release[2])
    assert len(caught) == 1
    check(adapter, Call(causal=True))


@pytest.mark.parametrize("revision", ["2.0.0", "2.0.2", "2.1.0", "2.4.1", "2.6.0", "2.7.3"])
def test_without_a_version_results_are_still_right(revision):
    adapter = flash_attn.load(stand_in_module(2, revision))
    assert adapter.describe()["version"] is None
    check(adapter, Call((3, 9), (7, 2), causal=True, dropout=0.2))
    assert bool(adapter.why_not(softcap=True)) == (revision != "2.7.3")


def test_an_unreadable_version_raises():
    with pytest.raises(ValueError, match="version='latest'"):
        flash_attn.load(stand_in_module(2, "2.6.2"), "latest")


def test_rocm_follows_torch_by_default(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert "ignored_softcap" in flash_attn.load(stand_in_module(2, "2.6.2")).quirks


@pytest.mark.parametrize("family", [(2, "2.8.4"), (3, "2025.12.4"), (4, "43")], ids=str)
def test_a_new_optional_parameter_and_a_new_order_change_nothing(family):
    def edit(function, parameters):
        shuffled = [word for word in reversed(parameters) if word != "*"]
        return ["*", *shuffled[:4], "tile_hint=7", *shuffled[4:]]

    check(invented(edit, *family), Call((3, 9), (7, 12), window=(4, 1), softcap=1.5))


def test_a_new_required_parameter_is_a_reason_for_the_pass_that_has_it():
    def edit(function, parameters):
        return [*parameters[:3], "q_chunk", *parameters[3:]] if "back" in function else parameters

    adapter = invented(edit, 3, "2025.4.10")
    assert adapter.why_not(needs_grad=False) == []
    assert "requires q_chunk in _flash_attn_backward" in adapter.why_not()[0]
    with pytest.raises(flash_attn.Unsupported, match="q_chunk"):
        check(adapter, Call())


@pytest.mark.parametrize(
    ("old", "call"),
    [("causal", Call(causal=True)), ("softcap", Call(softcap=2.0)), ("right", Call(window=(1, 1)))],
)
def test_a_feature_whose_parameter_was_renamed_is_refused(old, call):
    adapter = invented(renamed(old, "mystery", only="bwd"), 4, "43")
    assert adapter.why_not(**call.use(), needs_grad=False) == []
    with pytest.raises(flash_attn.Unsupported, match="has no parameter for"):
        check(adapter, call)


def test_a_function_that_swallows_keywords_carries_nothing():
    module = SimpleNamespace(_flash_attn_forward=lambda q, k, v, softmax_scale, **rest: None)
    reasons = " ".join(flash_attn.load(module).why_not(causal=True))
    assert "no parameter for causal" in reasons and "no backward" in reasons


def test_a_backward_without_buffers_gives_its_gradients_by_return():
    def edit(function, parameters):
        return [word for word in parameters if word not in ("dq=None", "dk=None", "dv=None")]

    check(invented(edit, 4, "43"), Call(causal=True))


def test_an_lse_in_an_unknown_layout_raises():
    def forward(q, k, v, softmax_scale=None, return_lse=False):
        return q, torch.zeros(q.shape[:-1])

    with pytest.raises(RuntimeError, match=r"LSE of shape \(2, 12, 4\)"):
        flash_attn.load(SimpleNamespace(_flash_attn_fwd=forward)).forward(*Call().tensors()[:3])
