"""`make sweep`: each causal, image-text and audio model type of transformers is right, or refused.

It prints one line a model, and fails on any other end.
"""

import argparse
import json
import os
import resource
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from te_cp_attention.integrations.transformers import register, set_context_parallel_group
from te_cp_attention.tools.ranks import RankFailedError
from tests.support import model_page
from tests.support.model_checks import (
    FAULT,
    picture_calls,
    text_calls,
    verdict_on,
    verdicts,
    words_of,
)
from tests.support.model_inputs import illustrated, voiced
from tests.support.model_page import EVERY_CALL, NOT_BUILT
from tests.support.ranks import Pool
from tests.support.tiny_models import tiny_configs, tiny_model

MOST_BYTES = 5 << 30  # for each of the two processes
RESULTS = Path(__file__).parents[2] / ".cache" / "sweep"


def _reference(kind, model_type):
    """The first config that eager attention can run, and its calls; or else the last, and why."""
    config, cause = None, ""
    try:
        for config in tiny_configs(kind, model_type):
            eager, calls = None, {}
            try:
                eager = tiny_model(kind, config, "eager")
                calls = text_calls(eager)
            except Exception as error:
                cause = words_of(error)
            if documents := eager is not None and illustrated(eager):
                calls |= picture_calls(eager, documents)
            if documents := eager is not None and voiced(eager):
                calls |= picture_calls(eager, documents, "sounds")
            if calls:
                return config, calls, cause
    except Exception as error:
        cause = words_of(error)
    return config, {}, cause


def judge(place, model_type, class_name):
    import transformers

    register()
    kind = getattr(transformers, class_name)
    config, calls, cause = _reference(kind, model_type)
    ends = {} if "dense" in calls else dict.fromkeys(model_page.TEXT, (NOT_BUILT, cause))
    try:
        model = tiny_model(kind, config, "te_cp")
    except Exception as error:
        verdict = verdict_on(error)
        return {EVERY_CALL: verdict} if verdict[0] != FAULT or calls else ends
    if calls:
        return ends | verdicts(model, place.group, calls)
    try:  # which needs no input
        set_context_parallel_group(model, place.group)
    except Exception as error:
        ends |= dict.fromkeys(("CP", "CP loss", "trainer"), verdict_on(error))
    return ends


def _quietly(place, *arguments):
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    return judge(place, *arguments)


def on_two_ranks(pool, function, *model):
    try:
        first, second = pool.run(2, function, *model)
    except (RankFailedError, EOFError) as error:
        return {EVERY_CALL: (FAULT, words_of(error))}
    differing = [name for name in first.keys() & second if first[name] != second[name]]
    return first | second | {x: (FAULT, f"{first[x]} but {second[x]}") for x in differing}


def _show(name, results):
    print(name, "|", " | ".join(x or "-" for x, _ in model_page.columns_of(results).values()))
    for end in dict.fromkeys(tuple(end) for end in results.values() if end[1]):
        calls = [call for call, each in results.items() if tuple(each) == end]
        print(f"    {end[0]} ({'; '.join(calls)}): {end[1]}")
    sys.stdout.flush()


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these model types")
    parser.add_argument("--resume", action="store_true", help="keep earlier ends, except faults")
    parser.add_argument("--page", action="store_true", help="rewrite their entries in the docs")
    return parser.parse_args()


def _is_sound(results):
    return results is not None and all(verdict != FAULT for verdict, _ in results.values())


def _models():
    """Each as its type and its class. Of the audio models, those that are only a decoder."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto as auto

    def among(*tasks):
        return {
            x for task in tasks for x in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()
        }

    models = among("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
    audio = among("MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "TEXT_TO_WAVEFORM")
    for model_type, class_name in audio - models:
        with suppress(Exception):  # A pair of any encoder and any decoder has no default config.
            if not CONFIG_MAPPING[model_type]().is_encoder_decoder:
                models.add((model_type, class_name))
    return sorted(models)


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some configs and layers would look for downloads.
    import transformers

    transformers.logging.set_verbosity_error()
    arguments, models = _arguments(), _models()
    if unknown := set(arguments.types) - {model_type for model_type, _ in models}:
        sys.exit(f"These are no causal, image-text or audio model types: {sorted(unknown)}")
    path = RESULTS / f"{transformers.__version__}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(path.read_text()) if path.exists() else {}
    ends = {name: saved.get(name) for name in map(" ".join, models)}
    wanted = [x for x in ends if not arguments.types or x.split()[0] in arguments.types]
    pool = Pool(2, timeout=120)
    print("model |", " | ".join(model_page.COLUMNS))
    for name in wanted:
        if not (arguments.resume and _is_sound(ends[name])):
            ends[name] = on_two_ranks(pool, _quietly, *name.split())
            path.write_text(json.dumps(ends))
            _show(name, ends[name])
    pool.close()
    swept = model_page.entries({name: ends[name] for name in wanted}, list(ends))
    print(model_page.counts({transformers.__version__: swept}))
    if faulty := [name for name in wanted if not _is_sound(ends[name])]:
        sys.exit(f"Neither right nor refused: {', '.join(faulty)}")
    if arguments.page:
        model_page.write(transformers.__version__, swept, is_whole=not arguments.types)


if __name__ == "__main__":
    main()
