"""In a loop of one's own, hooks and wrappers are judged by what they do to the loss."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy

from te_cp_attention.integrations.transformers import set_context_parallel_group, shift_labels
from tests.integrations.test_transformers_markers import IDS, RUN_ON, moved
from tests.support.hugging_face import refused, small_model
from tests.support.model_checks import sharded


class Around(torch.nn.Module):
    def __init__(self, model, result):
        super().__init__()
        self.model, self.result = model, result

    def forward(self, **inputs):
        return self.result(self.model(**inputs))


class Summing(Around):
    def forward(self, input_ids, position_ids, labels):
        logits = self.model(input_ids, position_ids=position_ids).logits
        return cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / 30


def on_shards(place, device):
    """A model, this rank's arguments, and its share of the loss."""
    whole = {"input_ids": IDS, "position_ids": RUN_ON, "shift_labels": shift_labels(IDS)}
    own, _ = sharded(moved(whole, device), place.group, names=list(whole))
    own |= {"labels": own["shift_labels"], "num_items_in_batch": 30}
    model = small_model("llama").to(device)
    set_context_parallel_group(model, place.group)
    return model, own, model(**own).loss


def z_loss(output):
    return output.logits.logsumexp(-1).square().mean()


def judges_hooks(place, device):
    model, own, share = on_shards(place, device)
    for change in (
        lambda output: output.loss + z_loss(output),
        lambda output: output.loss.add_(z_loss(output)),
    ):
        with model.register_forward_hook(lambda _, __, x, change=change: {"loss": change(x)}):
            for mode in torch.enable_grad, torch.no_grad:
                with mode(), refused("in its forward or in a hook"):
                    model(**own)
    with model.register_forward_hook(lambda _, __, x: {"loss": x.loss.double()}):
        for mode in torch.enable_grad, torch.no_grad:
            with mode():
                torch.testing.assert_close(model(**own)["loss"], share.double())
    with model.register_full_backward_hook(lambda *_: None):
        torch.testing.assert_close(model(**own, return_dict=False)[0], share)
    plain = model.forward
    model.forward = lambda **x: (plain(**x).loss + 1,)
    with refused("in its forward or in a hook"):
        model(**own)


def sees_a_change_in_place_when_compiled(place):
    model, own, _ = on_shards(place, "cpu")
    model.register_forward_hook(lambda _, __, x: {"loss": x.loss.add_(z_loss(x))})
    with pytest.raises(RuntimeError, match="loss_function in place"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(**own)


def judges_wrappers(place, device):
    model, own, share = on_shards(place, device)

    def result(function):
        wrapper = Around(model, function)
        set_context_parallel_group(wrapper, place.group)
        return wrapper(**own)

    for mode in torch.enable_grad, torch.no_grad:
        with mode():
            torch.testing.assert_close(result(lambda x: x.loss * 2), share * 2)
    torch.testing.assert_close(result(lambda x: x.loss.mul_(4) / 2 - x.loss), share * -2)
    for wrong in lambda x: x.loss * x.loss, lambda x: 1 / x.loss, lambda x: x.loss + z_loss(x):
        with refused("changes the result"):
            result(wrong)
    for pack in lambda *x: x, lambda *x: (x[0], {"total": x[1]}):
        found = result(lambda x, pack=pack: pack(x.logits, z_loss(x)))[1]
        with refused("Around computes a loss of its own"):
            (found["total"] if isinstance(found, dict) else found).backward()
    result(lambda x: (x.logits, x.loss * 2))[1].backward()
    result(lambda x: (x.loss, z_loss(x)))[0].backward()  # The second is only logged.
    temperature = torch.ones((), requires_grad=True, device=device).exp()
    result(lambda x: (x.logits * temperature, temperature))[0].sum().backward()


def reads_the_values_of_labels(place, device):
    model, own, share = on_shards(place, device)
    summing, inputs = Summing(model, None), (own["input_ids"], own["position_ids"])
    torch.testing.assert_close(summing(*inputs, own["labels"]), share)
    with refused("never shifted"):
        summing(*inputs, own["input_ids"])


def warns_of_no_loss_type(place, device):
    from transformers import modeling_utils

    model = small_model("llama")
    model.loss_type = None  # as for a subclass whose name does not say what it is
    with patch.object(modeling_utils.logger, "warning_once", side_effect=AssertionError):
        set_context_parallel_group(model, place.group)
        set_context_parallel_group(model, None)
    assert "_loss_function" not in vars(model)


def test_a_hook_may_not_add_to_the_loss(ranks, target):
    ranks.run(2, judges_hooks, target.device)


@pytest.mark.long
@pytest.mark.cpu
@pytest.mark.fullgraph
def test_a_compiled_hook_may_not_add_to_the_loss_in_place(ranks):
    ranks.run(2, sees_a_change_in_place_when_compiled)


def test_a_wrapper_may_scale_the_loss_but_not_train_on_another(ranks, target):
    ranks.run(2, judges_wrappers, target.device)


def test_a_wrapper_may_take_labels_that_are_shifted(ranks, target):
    ranks.run(2, reads_the_values_of_labels, target.device)


def test_setting_the_group_does_not_warn_of_a_loss_type(ranks, target):
    ranks.run(2, warns_of_no_loss_type, target.device)
