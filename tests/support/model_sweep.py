"""`make sweep`: each causal and image-text model type of transformers is right, or refused.

Arguments narrow it to those model types. It prints one line a model, and fails on any other end.
"""

import resource
import sys
import warnings
from collections import Counter

import torch

from te_cp_attention import gather, shard
from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from te_cp_attention.tools.ranks import RankFailedError
from tests.support.ranks import Pool
from tests.support.tiny_models import tiny_config, tiny_model

MOST_BYTES = 5 << 30  # for each of the two processes
LENGTHS = [7, 12, 5]
IDS, OTHER_IDS = torch.randint(3, 90, (2, 1, 24), generator=torch.Generator().manual_seed(0))
PACKED = torch.cat([torch.arange(length) for length in LENGTHS])[None]
# transformers looks for documents only when there is neither a cache nor a mask.
CALLS = {
    "dense": {},
    "packed": {"position_ids": PACKED},
    "packed, no cache": {"position_ids": PACKED, "use_cache": False},
    "packed, masked": {"position_ids": PACKED, "attention_mask": torch.ones_like(IDS)},
    "CP dense": {"position_ids": torch.arange(24)[None]},
    "CP packed": {"position_ids": PACKED},
}
RIGHT, REFUSED, NOT_BUILT, FAULT = "right", "refused", "not built", "FAULT"


def _error(found, expected):
    return ((found - expected).abs().max() / expected.abs().max()).item()


def _words(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:260]}"


def _logits(model, group, **inputs):
    if group is not None:
        inputs = {name: shard(x, 2, group.rank(), seq_dim=1) for name, x in inputs.items()}
    return gather(model(**inputs).logits, group, seq_dim=1)


def each_alone(eager, lengths):
    """With positions from 0, as in a pack: left to themselves, RoBERTa's would start at 2.

    With a mask, since Moshi is not causal without one.
    """
    parts = [
        eager(input_ids=x, position_ids=torch.arange(x.size(1))[None], attention_mask=x * 0 + 1)
        for x in IDS.split(lengths, 1)
    ]
    return torch.cat([part.logits for part in parts], 1)


def judge(model, group, call, expected):
    set_context_parallel_group(model, group)
    found = _logits(model, group, input_ids=IDS, **CALLS[call])
    if "packed" in call:
        first = LENGTHS[0]
        changed = torch.cat([OTHER_IDS[:, :first], IDS[:, first:]], 1)
        moved = _logits(model, group, input_ids=changed, **CALLS[call])
        if not (error := _error(moved[:, first:], found[:, first:])) < 1e-4:
            return FAULT, f"the first document moves the others' logits by {error:.0e}"
    if not (error := _error(found, expected)) < 1e-3:
        return FAULT, f"the logits differ from eager's by {error:.0e}"
    return RIGHT, ""


def _verdict_on(error):
    """A refusal comes from this package. Any other error leaves the user without a cause."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    is_ours = trace.tb_frame.f_globals["__name__"].startswith("te_cp_attention.")
    is_refusal = is_ours and isinstance(error, NotImplementedError | ValueError)
    return REFUSED if is_refusal else FAULT, _words(error)


@torch.no_grad()
def verdicts(place, model_type, class_name):
    """For each of `CALLS`, a verdict and its cause."""
    import transformers

    register()
    kind = getattr(transformers, class_name)
    try:
        config = tiny_config(kind, model_type)
        eager = tiny_model(kind, config, "eager")
        dense = eager(input_ids=IDS).logits
        assert dense.shape[:2] == IDS.shape and dense.isfinite().all(), "no logits for each token"
        expected = {"dense": dense, "CP dense": each_alone(eager, [24])}
        packed = each_alone(eager, LENGTHS)
    except Exception as error:
        return dict.fromkeys(CALLS, (NOT_BUILT, _words(error)))
    del eager
    try:
        model = tiny_model(kind, config, "te_cp")
    except Exception as error:
        return dict.fromkeys(CALLS, _verdict_on(error))
    results = {}
    for call in CALLS:
        group = place.group if "CP" in call else None
        try:
            results[call] = judge(model, group, call, expected.get(call, packed))
        except Exception as error:
            results[call] = _verdict_on(error)
    return results


def _quietly(place, *arguments):
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    return verdicts(place, *arguments)


def main(wanted):
    from transformers.models.auto import modeling_auto as auto

    models = {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    }
    if unknown := set(wanted) - {model_type for model_type, _ in models}:
        sys.exit(f"These are no causal or image-text model types: {sorted(unknown)}")
    pool, counts = Pool(2, timeout=240), {call: Counter() for call in CALLS}
    for model in sorted(each for each in models if not wanted or each[0] in wanted):
        try:
            results = pool.run(2, _quietly, *model)[0]
        except (RankFailedError, EOFError) as error:
            results = dict.fromkeys(CALLS, (FAULT, _words(error)))
        print(*model, "|", " | ".join(verdict for verdict, _ in results.values()))
        for cause in dict.fromkeys(cause for _, cause in results.values() if cause):
            print("   ", cause, flush=True)
        for call, (verdict, _) in results.items():
            counts[call][verdict] += 1
    pool.close()
    for call, count in counts.items():
        print(f"{call}:", ", ".join(f"{count[x]} {x}" for x in (RIGHT, REFUSED, NOT_BUILT, FAULT)))
    sys.exit(any(count[FAULT] for count in counts.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
