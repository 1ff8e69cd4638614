"""Stock scripts of TRL's DPO, KTO and reward trainers, and a `Trainer` with a loss of its own."""

import os
import random
import tempfile
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.functional import logsigmoid, pad

from te_cp_attention import functional
from tests.support.trainers import SIZES, VOCABULARY, Script, assert_same_run, model_of, run

SHARING = {"share_prefixes": True}


def pairs(count, seed):
    """Every third pair's answers begin alike, and every fourth has the prompt of the one before."""
    draw = random.Random(seed).randrange

    def text(most):
        return "".join(f"w{draw(2, VOCABULARY - 5)} " for _ in range(draw(2, most)))

    found = []
    for number in range(count):
        prompt = found[-1]["prompt"] if number % 4 == 3 else text(20)
        start = text(6) if number % 3 == 0 else ""
        found.append({"prompt": prompt, "chosen": start + text(9), "rejected": start + text(9)})
    return found


def _unpaired(examples):
    return [
        {"prompt": x["prompt"], "completion": x[name], "label": name == "chosen"}
        for x in examples
        for name in ("chosen", "rejected")
    ][: len(examples)]


def _on_disk(dataset, folder):
    """All ranks read the file of precomputed log-probabilities that the first writes beside it."""
    from datasets import load_from_disk

    paths = [tempfile.mkdtemp(dir=folder)]
    dataset.save_to_disk(paths[0])
    if dist.is_initialized():
        dist.broadcast_object_list(paths)
    return load_from_disk(paths[0])


def _perturbed(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for x in model.parameters():
            x += 0.02 * torch.randn_like(x)
    return model


def _reward_model(script):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    config = AutoConfig.for_model(script.family, **SIZES | script.model, num_labels=1)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config, attn_implementation="sdpa")


def _preferring(script, new_lora, change, kind, given):
    from datasets import Dataset
    from peft import LoraConfig

    is_reward = script.trainer == "RewardTrainer"
    for name, count in ("train_dataset", 22), ("eval_dataset", script.eval_examples):
        examples = pairs(count, seed=count)
        if is_reward:
            examples = [x | {"margin": number / 10} for number, x in enumerate(examples)]
        dataset = Dataset.from_list(_unpaired(examples) if "KTO" in script.trainer else examples)
        is_cached = script.args.get("precompute_ref_log_probs")
        given[name] = _on_disk(dataset, given["args"].output_dir) if is_cached else dataset
    if is_reward:
        given["model"] = _reward_model(script)
    if new_lora:
        task = "SEQ_CLS" if is_reward else "CAUSAL_LM"
        given["peft_config"] = LoraConfig(task_type=task, r=4, init_lora_weights=False)
    elif not is_reward and script.lora is None:
        given["ref_model"] = _perturbed(model_of(script))
    return change and change(kind, given)


def preferring(name, new_lora=False, change=None, args=None, **fields):
    """`new_lora` lets TRL add the adapter. Under `lora`, it copies the model's as the reference."""
    args = {"include_num_input_tokens_seen": "no", "learning_rate": 0.02} | (args or {})
    script = Script(f"{name}Trainer", args=args, **fields)
    return replace(script, edit=partial(_preferring, script, new_lora, change))


def as_if_only_the_first_rank_loaded(kind, given):
    """What `from_pretrained` leaves on the others under `cpu_ram_efficient_loading`."""
    if dist.is_initialized() and dist.get_rank():
        for model in given["model"], given.get("ref_model", given["model"]):
            for x in model.parameters():
                x.data.zero_()


def _collated_pairs(tokenizer, examples):
    prompts = [tokenizer(x["prompt"])["input_ids"] for x in examples] * 2
    answers = [tokenizer(x[name])["input_ids"] for name in ("chosen", "rejected") for x in examples]
    rows = [
        torch.tensor([x + y, [-100] * len(x) + y]) for x, y in zip(prompts, answers, strict=True)
    ]
    width = max(row.size(1) for row in rows)
    ids, labels = torch.stack([pad(x, (0, width - x.size(1)), value=-100) for x in rows], 1)
    return {"input_ids": ids.relu(), "attention_mask": (ids >= 0).long(), "labels": labels}


def plain_log_probs(model, labels, **inputs):
    every = model(**inputs).logits[:, :-1].log_softmax(-1)
    return every.gather(-1, labels[:, 1:, None].relu())[..., 0] * (labels[:, 1:] >= 0)


def with_its_own_loss(log_probs, script, kind, given):
    from datasets import Dataset

    from tests.support.trainers import tokenizer

    class Mine(kind):
        ref_model = _perturbed(model_of(script)).eval()

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            ours = log_probs(model, **inputs)
            with torch.no_grad():
                ratios = -log_probs(self.ref_model, **inputs)
            chosen, rejected = ((ratios + ours) * torch.arange(ours.size(1))).mean(1).chunk(2)
            loss = -logsigmoid(chosen - rejected).mean()
            return (loss, {"chosen": chosen}) if return_outputs else loss

    given["train_dataset"] = given["eval_dataset"] = Dataset.from_list(pairs(11, seed=1))
    given["data_collator"] = partial(_collated_pairs, tokenizer())
    given["args"].remove_unused_columns = False
    return Mine


def watched_run(place, script, dp_size=1, device="cpu"):
    """A run; its kinds of attention; and the most numbers for each token that it gathers."""
    from te_cp_attention import Partition

    calls, widths, attend, gather = [], [0], functional.attend, Partition.gather

    def attending(q, k, v, mask, **options):
        is_tree = getattr(mask, "mask", mask).is_tree
        calls.append((getattr(mask, "cp_size", 1), is_tree))
        return attend(q, k, v, mask, **options)

    def gathering(part, x, *args):
        widths.append(x[0].numel())
        return gather(part, x, *args)

    with (
        mock.patch.dict(os.environ, TQDM_DISABLE="1"),
        mock.patch.object(functional, "attend", attending),
        mock.patch.object(Partition, "gather", gathering),
    ):
        return run(place, script, dp_size, device=device), set(calls), max(widths)


def _sharing(script):
    return replace(script, block=script.block | SHARING)


def assert_as_on_one_process(two, script, stock, widest=4):
    """Under CP, then with shared prefixes, and then with those alone.

    The widest that may be gathered is a router's logits.
    """
    for each in script, _sharing(script):
        for seen, calls, width in two.run(2, watched_run, each):
            assert_same_run(seen, stock)
            assert {size for size, _ in calls} == {2}
            assert ((2, True) in calls) == (each is not script)
            assert 0 < width <= widest
    seen, calls, _ = watched_run(None, _sharing(script))
    assert_same_run(seen, stock)
    assert (1, True) in calls
