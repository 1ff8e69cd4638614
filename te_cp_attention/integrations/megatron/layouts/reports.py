"""Keep the validation loss that Megatron-LM logs under `--sft` from depending on the cut.

Before 0.20.1 it takes each rank's mean, and then the mean of those. If one rank has 2 tokens to
learn from with a loss of 10, and the other 8 with a loss of 8, that gives (5 + 1) / 2 = 3, where
18 / 10 is right. Whole documents make such counts common. So each rank reports its group's average,
a loss of 9 for 5 tokens, which changes nothing in a release that sums first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from te_cp_attention.integrations.megatron.layouts.calls import PatchedCall
from te_cp_attention.integrations.megatron.layouts.objections import has_dynamic_cp

TRAINING = "megatron.training.training"


def evaluate(call: PatchedCall) -> Any:
    options = sys.modules[TRAINING].get_args()
    if not getattr(options, "sft", False) or options.context_parallel_size == 1:
        return call.proceed()
    if has_dynamic_cp(options):  # The ranks of the static group then hold different samples.
        return call.proceed()

    @functools.wraps(call["forward_step_func"])
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        output, loss_function = call["forward_step_func"](*args, **kwargs)
        return output, loss_function and functools.partial(_loss_with_shared_report, loss_function)

    return call.proceed(forward_step_func=forward_step)


def _loss_with_shared_report(loss_function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from megatron.core.parallel_state import get_context_parallel_group

    result, group = loss_function(*args, **kwargs), get_context_parallel_group()
    report = result[-1] if isinstance(result, tuple) and isinstance(result[-1], dict) else {}
    for name, value in report.items():
        if isinstance(value, Tensor) and value.numel() == 2:  # a summed loss and its tokens
            report[name] = value.detach() / group.size()
            dist.all_reduce(report[name], group=group)
    return result
