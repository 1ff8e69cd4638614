"""A step of verl's worker on these ranks, and the same step row by row without verl's engine.

Imported only inside the ranks, after `import_verl`.
"""

import atexit
import copy
import functools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from omegaconf import OmegaConf
from verl.utils import tensordict_utils as tu
from verl.utils.megatron_utils import unwrap_model

import te_cp_attention.integrations.verl.plugin  # noqa: F401  A checkout has no entry point.
from examples.verl_job import ACTOR, actor_of, job_config, parameters_of, rollouts, write_model
from te_cp_attention.integrations.megatron import disable
from tests.support.megatron_core.layers import forget_layout
from tests.support.verl_engine.packages import MODEL, VOCABULARY

ON_GPU = torch.cuda.is_available()
WIDER = {"hidden_size": 512, "intermediate_size": 512, "dtype": "bfloat16"} if ON_GPU else {}
ENGINE, LAYERS = f"{ACTOR}.megatron", f"{ACTOR}.megatron.override_transformer_config"
BALANCED, SHARED = {"layout": "balanced"}, {"share_prefixes": True}
# Each prompt's length and its answers'. No total divides by 2, and one row shares nothing.
GROUPS = (41, (3, 9, 1, 6)), (17, (5, 12, 2)), (9, (8,)), (30, (7, 4, 11, 3))

_folder = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, _folder)
_JOB = job_config(write_model(_folder, **MODEL | WIDER), [f"{ACTOR}.entropy_coeff=0.1"])


def config_for(block, changes=(), *, cp=1, pp=1, tp=1, room=80):
    """`room` is a microbatch's tokens on all of its CP ranks."""
    sizes = {"context": cp, "pipeline_model": pp, "tensor_model": tp}
    fields = {f"{ENGINE}.{name}_parallel_size": size for name, size in sizes.items()}
    fields |= {f"{ACTOR}.ppo_max_token_len_per_gpu": room // cp, **dict(changes)}
    config = copy.deepcopy(_JOB)
    for key, value in (fields | ({} if block is None else {"cp_attention": block})).items():
        OmegaConf.update(config, key, value, force_add=True)
    return config


def afresh():
    disable()
    forget_layout()
    for name in "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN":
        os.environ.pop(name, None)


def worker_for(*args, role="actor", **kwargs):
    afresh()
    return actor_of(config_for(*args, **kwargs), role)


def batch_of(groups=GROUPS, seed=0):
    """Scattered, as verl's balancing leaves it."""
    batch = rollouts(groups, VOCABULARY, seed)
    order = torch.randperm(len(batch), generator=torch.Generator().manual_seed(seed))
    return tu.index_select_tensor_dict(batch, order)


def share_of(engine, batch):
    size, rank = engine.get_data_parallel_size(), engine.get_data_parallel_rank()
    return list(range(len(batch)))[rank * len(batch) // size : (rank + 1) * len(batch) // size]


def gradients_in(engine, train):
    """Those that the optimizer is given."""
    found = {}

    def step():
        for chunk in unwrap_model(engine.module):
            found.update(
                {k: x.main_grad.float().cpu().clone() for k, x in parameters_of(chunk).items()}
            )
        return 0.0

    with mock.patch.object(engine, "optimizer_step", step):
        output = train()
    return found, None if output is None else tu.get(output, "metrics")


def per_token(output, rows):
    """A row's last token predicts nothing."""
    if output is None:
        return {}
    names = {"log_probs", "entropy", "values"} & set(output.keys())
    pairs = ((name, zip(rows, output[name].unbind(), strict=True)) for name in names)
    return {f"{name} {row}": x[:-1].float() for name, each in pairs for row, x in each}


def step(worker, batch, replicated=False):
    """This rank's results and gradients by name, and the step's metrics.

    If each replica gets the whole batch, their mean is the step of one.
    """
    engine = worker.actor.engine
    rows = list(range(len(batch))) if replicated else share_of(engine, batch)
    own, size = tu.index_select_tensor_dict(batch, rows), engine.get_data_parallel_size()
    tu.assign_non_tensor(own, compute_loss=False, mini_batch_size=len(rows) * size)
    found = per_token(worker.compute_log_prob(own.copy()), rows)
    gradients, metrics = gradients_in(engine, lambda: worker.update_actor(own))
    return found | gradients, metrics


def alone(chunk, tokens):
    tokens = tokens[None].to(torch.cuda.current_device())
    future = torch.ones(1, 1, tokens.size(1), tokens.size(1), device=tokens.device).triu(1).bool()
    return chunk(tokens, None, future)[0].float().cpu()


def row_by_row(worker, batch, outputs_of, loss_function):
    """`worker` has stock Megatron's whole model. `outputs_of` takes a row's number and logits."""
    chunk = unwrap_model(worker.engine.module)[0]
    rows = [outputs_of(n, alone(chunk, x)) for n, x in enumerate(batch["input_ids"].unbind())]
    outputs = {
        name: torch.nested.as_nested_tensor([row[name] for row in rows], layout=torch.jagged)
        for name in rows[0]
    }
    counts = {"dp_size": 1, "batch_num_tokens": int(batch["loss_mask"].values().sum())}
    loss, _ = loss_function(model_output=outputs, data=tu.assign_non_tensor(batch.copy(), **counts))
    named = parameters_of(chunk)
    gradients = [x.float().cpu() for x in torch.autograd.grad(loss, list(named.values()))]
    found = per_token({name: x.detach() for name, x in outputs.items()}, range(len(rows)))
    return found | dict(zip(named, gradients, strict=True))


def expected_of(batch, changes=()):
    # cuDNN would build a graph for each row's length.
    worker = worker_for(None, {f"{LAYERS}.attention_backend": "unfused", **dict(changes)})
    temperatures = torch.as_tensor(batch["temperature"]).expand(len(batch))

    def outputs_of(row, logits):
        scores = (logits / temperatures[row]).log_softmax(-1)
        chosen = scores.gather(1, batch["input_ids"][row].roll(-1)[:, None])[:, 0]
        return {"log_probs": chosen, "entropy": -(scores.exp() * scores).sum(-1)}

    return row_by_row(worker.actor, batch, outputs_of, worker.loss_fn)


@functools.cache
def usual():
    return expected_of(batch_of())


def errors(found, expected):
    """Relative. A rank has the gradients of its own stage, and maybe the results of its replica."""
    assert any("layer" in name for name in found)
    norms = {name: expected[name].norm().clamp(min=1e-12) for name in found}
    return {name: float((x - expected[name]).norm() / norms[name]) for name, x in found.items()}


def assert_close(found, expected, bound=2e-5):
    wrong = {name: x for name, x in errors(found, expected).items() if not x < bound}
    assert not wrong, wrong
