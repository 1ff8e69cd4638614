"""What a signature cannot show. This is the only place where version numbers are compared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import Version

from .signatures import Interface

NEWEST_KNOWN = {2: Version("2.8.4"), 3: Version("3.0.0"), 4: Version("4.0.0b43")}


@dataclass(frozen=True, eq=False)
class Release:
    interface: Interface
    version: Version
    rocm: bool = False
    version_assumed: bool = False  # nothing reports one, so it is the oldest that fits
    triton: str | None = None  # the module of ROCm's Triton kernels, if they replace the extension

    @property
    def generation(self) -> int:
        return self.interface.generation

    @property
    def early_fa3(self) -> bool:
        """FA3 kept one version number through its rewrite, which merged the varlen functions."""
        return self.generation == 3 and self.interface.varlen_forward is not self.interface.forward

    @property
    def newer_than_known(self) -> bool:
        return _without_suffixes(self.version) > NEWEST_KNOWN[self.generation]

    def fa2_before(self, version: str) -> bool:
        return self.generation == 2 and self.version < Version(version)

    def fa4_before(self, version: str) -> bool:
        return self.generation == 4 and _without_suffixes(self.version) < Version(version)

    def __str__(self) -> str:
        name = "flash-attn" if self.generation == 2 else f"flash-attn-{self.generation}"
        version = "of unknown version" if self.version_assumed else self.version
        build = " on ROCm's Triton backend" if self.triton else " for ROCm" if self.rocm else ""
        return f"{name} {version}{build}"


class Quirk(NamedTuple):
    name: str
    applies: Callable[[Release], bool]
    reason: str


QUIRKS = (
    Quirk(
        "top_left_causal",
        lambda r: r.fa2_before("2.1.0"),
        "The causal mask starts in the top-left corner, so queries are padded to a square.",
    ),
    Quirk(
        "tall_window",
        lambda r: r.generation == 2 or r.early_fa3,
        "The right side of a window is bounded by the key length, which is wrong with more "
        "queries than keys, so such calls go as varlen with a larger max_seqlen_k.",
    ),
    Quirk(
        "causal_alibi_offset",
        lambda r: r.generation == 2 and not r.triton,
        "Plain causal ALiBi shifts each row's LSE, so it runs as a window over all earlier keys.",
    ),
    Quirk(
        "positive_empty_lse",
        lambda r: r.generation in (2, 3),
        "A row that sees no key can have an LSE of +inf, which is turned into -inf.",
    ),
    Quirk(
        "backward_wants_positive_empty_lse",
        lambda r: r.rocm or bool(r.triton) or r.early_fa3,
        "The backward is not known to guard against an LSE of -inf, so it gets +inf back.",
    ),
    Quirk(
        "padded_varlen_lse",
        lambda r: r.fa2_before("2.7.0" if r.rocm else "2.6.0"),
        "The varlen LSE is [batch, heads, max_seqlen_q], and is converted in both passes.",
    ),
    Quirk(
        "unwritten_empty_sequences",
        lambda r: r.fa2_before("2.4.1") or r.early_fa3,
        "Results stay uninitialised for a sequence with no keys or no queries, and are zeroed.",
    ),
    Quirk(
        "single_query_fold",
        lambda r: r.generation == 2,
        "With max_seqlen_q=1 and GQA every sequence is taken to have one query, so 2 is passed.",
    ),
    Quirk(
        "contiguous_only",
        lambda r: r.fa2_before("2.6.2" if r.rocm else "2.0.1") or bool(r.triton),
        "Some tensors are read with the strides of others, so all are made contiguous.",
    ),
    Quirk(
        "no_rng_state",
        lambda r: r.fa2_before("2.0.2"),
        "The forward returns no dropout seed, so the default generator is saved and replayed.",
    ),
    Quirk(
        "none_is_unbounded",
        lambda r: r.generation == 4,
        "Most betas take a window side of -1 as an offset, so None is passed.",
    ),
    Quirk(
        "equal_head_sizes",
        lambda r: r.generation == 2 or (r.generation == 3 and not _is_recent_fa3(r.interface)),
        "Q, K and V need one head size, a multiple of 8, so they are padded with zeros.",
    ),
    Quirk(
        "three_head_sizes",
        lambda r: r.early_fa3,
        "Only head sizes 64, 128 and 256 are compiled, so others are padded with zeros.",
    ),
    Quirk(
        "head_size_128",
        lambda r: r.rocm and r.fa2_before("2.6.2"),
        "Head sizes above 128 are not compiled, and are refused.",
    ),
    Quirk(
        "backward_head_size_128",
        lambda r: r.early_fa3,
        "A backward with a head size above 128 is not always compiled, and is refused.",
    ),
    Quirk(
        "no_wide_backward_on_small_gpus",
        lambda r: r.fa2_before("2.5.5"),
        "A backward with a head size above 192 needs sm80 or sm90.",
    ),
    Quirk(
        "no_224_backward_on_small_gpus",
        lambda r: r.fa2_before("2.6.2"),
        "A backward with a head size of 200 to 224 needs sm80 or sm90.",
    ),
    Quirk(
        "no_wide_dropout_on_small_gpus",
        lambda r: r.generation == 2,
        "With under 144 KB of shared memory, a backward with dropout and a head size above 192 "
        "raises or launches no kernel, and is refused.",
    ),
    Quirk(
        "no_gpu_after_sm90",
        lambda r: r.fa2_before("2.7.3") or r.generation == 3,
        "GPUs after sm90 are refused.",
    ),
    Quirk(
        "broken_softcap_backward",
        lambda r: (r.fa2_before("2.6.2") and not r.fa2_before("2.6.0")) or r.fa4_before("4.0.0b9"),
        "The backward takes softcap but does not apply it, so it is refused.",
    ),
    Quirk(
        "ignored_softcap",
        lambda r: r.rocm or bool(r.triton),
        "ROCm builds take softcap but do not apply it, so it is refused.",
    ),
    Quirk(
        # Later kernels live in the aiter package, so flash-attn's version says nothing about them.
        "ignored_window",
        lambda r: bool(r.triton),
        "Up to 2.8.3 both passes ignore the window, and later the backward may, so it is refused.",
    ),
    Quirk(
        "constant_dropout_seed",
        lambda r: bool(r.triton),
        "Dropout raises in 2.7, and from 2.8.0 draws one mask for every call, so it is refused.",
    ),
    Quirk(
        "unfinished_backward",
        lambda r: bool(r.triton) and r.fa2_before("2.8.0"),
        "The backward ignores ALiBi, reads past K and V under GQA, and keeps a dQ for every 64 "
        "keys, so it is refused.",
    ),
    Quirk(
        # The rewrite that turned the LSE renamed the module, and still called itself 2.8.3.
        "transposed_varlen_lse",
        lambda r: r.triton == "interface_fa",
        "The varlen LSE is [tokens, heads], and is transposed in both passes.",
    ),
    Quirk(
        "empty_causal_block_overrun",
        lambda r: r.triton == "interface_fa",
        "A causal block that sees no key writes past its sequence, so the device asserts that "
        "every sequence has keys, and no more queries than keys.",
    ),
    Quirk(
        "zero_empty_lse",
        lambda r: bool(r.triton),
        "A row that sees no key can have an LSE of 0, so such rows are found from the lengths.",
    ),
    Quirk(
        "slopes_for_each_sequence",
        lambda r: bool(r.triton),
        "Up to 2.8.3 ALiBi's slopes must be [sequences, heads], so they are expanded.",
    ),
    Quirk(
        "int32_offsets",
        lambda r: bool(r.triton),
        "Element offsets wrap at 2**31, so larger tensors are refused.",
    ),
    Quirk(
        "plain_sm90_backward",
        lambda r: r.fa4_before("4.0.0b5"),
        "The sm90 backward has no varlen, window or deterministic mode, so those are refused.",
    ),
    Quirk(
        "no_256_on_sm100",
        lambda r: r.fa4_before("4.0.0b11"),
        "On sm100 and sm110, head sizes above 192 for Q and K, or 128 for V, are refused.",
    ),
    Quirk(
        "plain_256_forward_on_sm100",
        lambda r: r.fa4_before("4.0.0b34"),
        "The sm100 forward for head size 256 asserts against windows and softcap, which are "
        "refused.",
    ),
    Quirk(
        "plain_256_backward_on_sm100",
        lambda r: r.fa4_before("4.0.0b39"),
        "The sm100 backward for head size 256 asserts against windows and softcap, which are "
        "refused.",
    ),
    Quirk(
        "no_deterministic_256_on_sm100",
        lambda r: r.fa4_before("4.0.0b34"),
        "The sm100 backward for head size 256 asserts against deterministic mode, which is "
        "refused.",
    ),
    Quirk(
        "uint32_offsets",
        lambda r: r.fa2_before("2.5.0"),
        "Element offsets wrap at 2**32, so larger tensors are refused.",
    ),
    Quirk(
        "int32_scratch_rows",
        lambda r: r.fa2_before("2.8.0"),
        "The offset of a row in the dQ scratch wraps at 2**31, so such a backward is refused.",
    ),
    Quirk(
        "int32_scratch_batch",
        lambda r: r.generation == 2,
        "The offset of a dense batch entry in the dQ scratch wraps at 2**31, so such a backward "
        "is refused.",
    ),
)


def quirks_of(release: Release) -> dict[str, str]:
    """Name -> reason, for the quirks that this release has."""
    return {quirk.name: quirk.reason for quirk in QUIRKS if quirk.applies(release)}


def oldest_version(interface: Interface) -> Version:
    """The oldest release with these signatures. It has every quirk of the later ones."""
    if interface.generation == 3:
        return Version("3.0.0b1")
    entries = (interface.varlen_forward, interface.varlen_backward)
    names = {name for entry in entries if entry for name in entry.required}
    if interface.generation == 4:
        arrivals = {"qv": "4.0.0b9", "dlse": "4.0.0b5"}
        return Version(next((arrivals[name] for name in arrivals if name in names), "4.0.0b3"))
    arrivals = {
        "zero_tensors": "2.7.3",
        "window_size_left": "2.7.0",
        "seqused_k": "2.6.2",
        "softcap": "2.6.0",
        "block_table": "2.5.7",
        "deterministic": "2.4.1",
        "alibi_slopes": "2.4.0",
        "window_size": "2.3.0",
        "rng_state": "2.0.2",
    }
    return Version(next((arrivals[name] for name in arrivals if name in names), "2.0.0"))


def _is_recent_fa3(interface: Interface) -> bool:
    """`is_causal` is the first change of signature after the backward took unequal head sizes."""
    return interface.backward is not None and "is_causal" in interface.backward.required


def _without_suffixes(version: Version) -> Version:
    """`2.8.4.post1` and `2.8.4+vendor` are builds of 2.8.4, not newer releases."""
    stage = "".join(map(str, version.pre or ()))
    return Version(version.base_version + stage)
