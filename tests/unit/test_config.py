"""The `cp_attention` block reads the same however it is written, and bad ones are explained."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import pytest

from te_cp_attention.config import Config, ConfigError, load_config, settings
from tests.support.snippets import DOCS, run_snippet, snippet

CLEAN = """\
cp_attention:
  enabled: true
  backend: flash
  cp_comm_type: a2a+p2p
  deterministic: true
  check_ranks: false
  link_gb_per_s: 45
  layout: balanced
"""
EXPECTED = Config(True, "flash", "a2a+p2p", True, False, 45.0, "balanced")
NESTED = "".join(f"  {line}\n" for line in CLEAN.splitlines())


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return write_and_load


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252 comment": f"# réglage\n{CLEAN}".encode("cp1252"),
    "no-break spaces": CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
    "comments": "# top\n" + CLEAN.replace("\n", "  # why\n"),
    "document markers": f"---\n{CLEAN}---\n",
    "capitals": CLEAN.replace("true", "True").replace("flash", "FLASH").replace("a2a", "A2A"),
    "quotes": CLEAN.replace("true", '"true"').replace("false", "'false'").replace("45", '"45"'),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "no"),
    "exponent": CLEAN.replace("45", "4.5e1"),
    "list of one": CLEAN.replace("a2a+p2p", "[a2a+p2p]"),
    "alias": CLEAN.replace("cp_attention:", "shared: &block") + "cp_attention: *block\n",
    "merge": CLEAN.replace("cp_attention:", "shared: &block").replace("flash", "sdpa")
    + "cp_attention:\n  backend: flash\n  <<: *block\n",
    "recipe": "name: ${oc.env:JOB}\nseed: ???\ndata: !include data.yaml\n"
    f"model:\n  ffn: ${{multiply:4,${{.hidden}}}}\n{NESTED}trainer: {{devices: 8}}\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_reads_as_the_clean_file(load, spelling):
    assert load(SPELLINGS[spelling]) == EXPECTED


BLOCK = "cp_attention:\n  enabled: true\n"
MISTAKES = [
    (BLOCK + "  backnd: flash\n", 3, "unknown key 'backnd'.*Did you mean 'backend'"),
    (BLOCK + "  enabled: false\n", 3, r"'enabled' is repeated \(first at .*run.yaml:2\)"),
    (BLOCK + BLOCK, 3, "'cp_attention' is repeated"),
    (BLOCK + "model:\n" + NESTED, 4, "also given at .*run.yaml:1"),
    (BLOCK + "  backend: flsh\n", 3, "backend cannot be 'flsh'. Did you mean 'flash'"),
    (BLOCK + "  layout: balance\n", 3, "layout cannot be 'balance'. Did you mean 'balanced'"),
    (BLOCK + "  backend: [flash]\n", 3, "a list"),
    (BLOCK + "  backend: ${kernel}\n", 3, "interpolations are not resolved"),
    (BLOCK + "  backend: !!python/name:os.getcwd flash\n", 3, "tagged"),
    (BLOCK + "  cp_comm_type:\n  - p2p\n  - allgather\n", 5, "Did you mean 'all_gather'"),
    (BLOCK + "  cp_comm_type: []\n", 3, "empty list"),
    (BLOCK + "  deterministic: ture\n", 3, "Did you mean 'true'"),
    (BLOCK + "  link_gb_per_s: 0\n", 3, "positive number"),
    (BLOCK + "  link_gb_per_s: true\n", 3, "positive number"),
    (BLOCK + "  link_gb_per_s: nan\n", 3, "positive number"),
    (BLOCK + "  <<: 3\n", 3, "takes a mapping"),
    (BLOCK + "\tbackend: flash\n", 3, "tabs"),
    (BLOCK + "# \x07\n", 3, r"U\+0007"),
    (BLOCK + "---\nother: 1\n", 4, "second YAML document"),
    ("cp_attention:\n  enabled:\n", 2, "enabled cannot be 'null'"),
    ("cp_attention:\nenabled: false\n", 1, "is empty.*Indent"),
    ("cp_attention: false\n", 1, "must hold keys"),
    ("model:\n  layers: 2\n  cp-attention: {}\n", 3, "'cp_attention' for 'cp-attention'"),
    ("trainer: {}\n", 1, "no 'cp_attention' block"),
    ("- a list\n", 1, "no 'cp_attention' block"),
    ("", 1, "no 'cp_attention' block"),
]


@pytest.mark.parametrize(("text", "line", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_reported_with_its_file_and_line(load, text, line, message):
    with pytest.raises(ConfigError, match=f"run.yaml:{line}: .*{message}"):
        load(text)


def test_a_missing_file_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: cannot read"):
        load_config(tmp_path / "absent.yaml")


def test_a_file_may_have_one_mebibyte_and_no_more(load):
    at_limit = CLEAN + "#" * (2**20 - len(CLEAN))
    assert load(at_limit) == EXPECTED
    with pytest.raises(ConfigError, match="over 1 MiB"):
        load(at_limit + "#")


def test_an_alias_explosion_is_refused(load):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)]
    with pytest.raises(ConfigError, match="aliases expand"):
        load("a0: &a0 x\n" + "".join(levels) + CLEAN)


@pytest.mark.parametrize("text", ["a: &a [*a]\n", "a: " + "[" * 2000], ids=["cycle", "depth"])
def test_endless_nesting_is_refused(load, text):
    with pytest.raises(ConfigError, match="nests too deeply"):
        load(CLEAN + text)


def test_a_python_tag_is_never_run(load, tmp_path):
    made = tmp_path / "made"
    assert load(f"{CLEAN}x: !!python/object/apply:os.mkdir ['{made}']\n") == EXPECTED
    assert not made.exists()


def test_a_mapping_may_be_the_block_or_hold_it():
    block = dataclasses.asdict(EXPECTED)
    for source in (block, {"cp_attention": block}, {"model": {"cp_attention": block}}):
        assert load_config(source) == EXPECTED
    with pytest.raises(ConfigError, match="Did you mean 'check_ranks'"):
        load_config({"check_rank": True})
    with pytest.raises(ConfigError, match="no 'cp_attention' block"):
        load_config({"model": {"num_layers": 2}})
    with pytest.raises(ConfigError, match="config=3 cannot be used"):
        load_config(3)


def test_values_outside_the_block_of_a_lazy_mapping_stay_unresolved():
    class Recipe(Mapping):
        def __iter__(self):
            return iter(["missing", "cp_attention"])

        def __len__(self):
            return 2

        def __getitem__(self, key):
            assert key == "cp_attention"
            return {"backend": "sdpa"}

    assert load_config(Recipe()).backend == "sdpa"


def test_omitted_and_null_keys_differ_from_explicit_defaults(load):
    assert load("cp_attention: {backend: null, link_gb_per_s: ~}") == Config()
    explicit = load("cp_attention: {backend: auto, deterministic: false}")
    assert (explicit.backend, explicit.deterministic) == ("auto", False)


@pytest.mark.parametrize(
    ("given", "framework", "expected"),
    [
        ("p2p", "a2a", "p2p"),
        ("auto", "a2a", "auto"),
        (["a2a", "all_gather", "p2p"], "a2a", "all_gather"),
        (None, "a2a", "a2a"),
        (None, "p2p", "auto"),
        (None, None, "auto"),
    ],
)
def test_a_given_type_wins_and_an_omitted_one_follows(given, framework, expected):
    config = load_config({"cp_comm_type": given})
    assert config.layer_cp_comm_type(framework, layer_number=2, num_layers=3) == expected


def test_reading_p2p_as_auto_is_logged_once(caplog):
    settings._log_p2p_means_auto.cache_clear()
    with caplog.at_level(logging.INFO, "te_cp_attention"):
        for layer_number in (1, 2):
            Config().layer_cp_comm_type("p2p", layer_number, 2)
    assert caplog.text.count("read as 'auto'") == 1


def test_bad_types_for_a_model_are_refused():
    with pytest.raises(ConfigError, match="lists 2 types, but the model has 4 layers"):
        load_config({"cp_comm_type": ["p2p", "a2a"]}).layer_cp_comm_type(None, 1, 4)
    with pytest.raises(ValueError, match="all_gather"):
        Config().layer_cp_comm_type("allgather", 1, 4)


def test_every_shipped_config_loads():
    paths = list((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert paths
    assert all(load_config(path).enabled for path in paths)


def test_the_documented_loading_and_block(tmp_path, monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    assert run_snippet("configuration.md", "import load_config")["config"].backend == "sdpa"
    (tmp_path / "run.yaml").write_text(snippet("configuration.md", "cp_attention:\n"))
    assert load_config(tmp_path / "run.yaml").cp_comm_type == "auto"
