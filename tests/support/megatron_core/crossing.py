"""One rank of `test_megatron_against_te.py`: FOLDER NAME OTHER_NAME CP_SIZE CASE...

Like the example that it builds on, this knows nothing of te-cp-attention. Two jobs run it side by
side. Each trains and saves every case, then loads what the other saved.
"""

import logging
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from examples import plain_gpt

STEPS = 3
FIELDS = {
    "dense": {},
    "packed": {},
    "sinks": {"softmax_type": "learnable", "cp_comm_type": "a2a"},  # TE's only type for sinks
}


def build(case):
    return plain_gpt.build_model(torch.bfloat16, **FIELDS[case])


def sharded_state(model):
    group = plain_gpt.parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata={"dp_cp_group": group})


def snapshot(model, case):
    loss = plain_gpt.forward_backward(model, STEPS, case == "packed")
    return {"loss": loss, "weights": {n: p.detach().cpu() for n, p in model.named_parameters()}}


def train_and_save(case, checkpoint):
    from megatron.core import dist_checkpointing

    model = build(case)
    attention = model.decoder.layers[0].self_attention.core_attention
    if case == "sinks":  # far from their start at zero, so that losing them would show
        attention.softmax_offset.data.copy_(torch.tensor([3.0, 5.0, 6.0, 8.0]))
    losses = plain_gpt.train(model, STEPS, case == "packed")
    result = {"attention": type(attention).__name__, "losses": [next(losses)]}
    result["gradients"] = {n: p.grad.float().cpu() for n, p in model.named_parameters()}
    result["losses"] += losses
    checkpoint.mkdir(exist_ok=True)
    dist_checkpointing.save(sharded_state(model), str(checkpoint))
    result["saved"] = snapshot(model, case)
    checkpoint.with_suffix(".ready").touch()
    return result


def load(case, checkpoint):
    from megatron.core import dist_checkpointing

    while not checkpoint.with_suffix(".ready").exists():  # the test ends a job that waits in vain
        time.sleep(0.05)
    model = build(case)
    model.load_state_dict(dist_checkpointing.load(sharded_state(model), str(checkpoint)))
    return snapshot(model, case)


def main(folder, name, other, cp_size, *cases):
    logging.basicConfig()
    logging.getLogger("te_cp_attention").setLevel(logging.INFO)
    plain_gpt.start_ranks(int(cp_size), pipeline_size=2)
    stage = plain_gpt.parallel_state.get_pipeline_model_parallel_rank()

    def record(kind, case, result):
        if plain_gpt.parallel_state.get_context_parallel_rank() == 0:
            torch.save(result, Path(folder, f"{name}-{case}-{kind}-{stage}.pt"))
            print(time.strftime("%X"), kind, case, result.get("losses") or result["loss"])

    for case in cases:
        record("trained", case, train_and_save(case, Path(folder, f"{name}-{case}")))
    for case in cases:
        if case != "packed":  # its checkpoint is no different from the dense one
            record("loaded", case, load(case, Path(folder, f"{other}-{case}")))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
