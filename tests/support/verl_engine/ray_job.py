"""verl's driver and two Ray workers at CP=2. The arguments are overrides of the job's config.

Nothing here imports the plugin or sets a variable for it, until the workers have answered.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

# By default Ray finds this host's address by the route to a public one, and reports its use.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray
import torch
import torch.distributed as dist

from examples.verl_job import ACTOR, import_verl, job_config, write_model
from tests.support.verl_engine.packages import MODEL


def worker_class():
    from verl.single_controller.base.decorator import Dispatch, register
    from verl.workers.engine_workers import ActorRolloutRefWorker

    class OnCpu(ActorRolloutRefWorker):
        def __init__(self, *args, **kwargs):
            import_verl("cpu")
            dist.init_process_group("gloo")
            super().__init__(*args, **kwargs)

        @register(dispatch_mode=Dispatch.ONE_TO_ALL)
        def layouts(self):
            parts = self.actor.engine.module[0].named_modules()
            return [x.settings.layout for name, x in parts if name.endswith("core_attention")]

    return ray.remote(OnCpu)


def start_ray(folder):
    os.environ["HOME"] = str(folder)  # Ray would leave its token in the user's own.
    # The API server would ask the clouds' metadata services where it runs, even without reports.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder),
        )


def main(folder):
    import_verl("cpu")
    from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
    from verl.utils import tensordict_utils as tu
    from verl.utils.config import validate_config

    sizes = [f"{ACTOR}.megatron.context_parallel_size=2", "trainer.n_gpus_per_node=2"]
    config = job_config(write_model(folder / "model", **MODEL), [*sizes, *sys.argv[1:]])
    validate_config(config, use_reference_policy=False, use_critic=False)
    assert not any(name.startswith("TE_CP") for name in os.environ)
    start_ray(folder)
    actor = RayClassWithInitArgs(worker_class(), config=config.actor_rollout_ref, role="actor")
    pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
    workers = RayWorkerGroup(pool, actor, device_name="cpu")
    workers.init_model()
    print("layouts:", workers.layouts())

    from tests.support.verl_engine import steps

    batch = tu.assign_non_tensor(steps.batch_of(), compute_loss=False, mini_batch_size=12)
    found = steps.per_token(workers.compute_log_prob(batch), range(len(batch)))
    metrics = tu.get(workers.update_actor(batch), "metrics")
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
    expected = steps.expected_of(batch, {f"{ACTOR}.entropy_coeff": 0.0})
    assert len(found) == 2 * len(batch)
    for name, x in found.items():
        torch.testing.assert_close(x, expected.pop(name), atol=1e-4, rtol=0)
    norm = torch.cat([x.flatten() for x in expected.values()]).norm()
    torch.testing.assert_close(torch.tensor(metrics["grad_norm"][0]), norm)
    print(f"sharing: {metrics['prefix_sharing'][0]:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            main(Path(scratch))
        finally:
            ray.shutdown()
