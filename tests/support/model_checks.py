"""Judge a model's logits and gradients by those of eager attention on each document alone."""

from contextlib import suppress
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from te_cp_attention import functional, gather, shard
from te_cp_attention.adapters.transformers import ROUTER_FLAG, tunes_temperature
from te_cp_attention.integrations.transformers import set_context_parallel_group, shift_labels
from te_cp_attention.integrations.transformers.objections import decoder_of
from te_cp_attention.integrations.transformers.trainers.calls import WholeBatchModel
from tests.support.model_inputs import PER_TOKEN, Batch, counting, packed, padded, texts

RIGHT, REFUSED, FAULT = "right", "refused", "FAULT"
LENGTHS = [7, 12, 5]
TOLERANCE = 1e-3


class Results(NamedTuple):
    logits: torch.Tensor  # [tokens of all documents, vocabulary]
    gradients: dict


class Step(NamedTuple):
    """A collator's whole batch, which a trainer runs under CP. The loss stands for the logits."""

    inputs: dict
    expected: Results
    is_sharded = True


class Call(NamedTuple):
    batch: Batch
    expected: Results
    is_sharded: bool = False
    layout: str = "zigzag"


def _results(model, logits, share=1.0):
    """Of a loss in which every logit counts. Unlike a head's own, it is the same for all models."""
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    loss = (logits * weights.to(logits.device)).sum() * share
    return Results(logits.detach(), _gradients(model, loss))


def _gradients(model, loss):
    model.zero_grad()
    loss.backward()
    parameters = model.named_parameters()
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in parameters}


def _summed(gradients, group):
    sums = torch.cat([x.flatten() for x in gradients.values()])
    dist.all_reduce(sums, group=group)
    return dict(zip(gradients, sums.split([x.numel() for x in gradients.values()]), strict=True))


def _steps(name, eager, rows):
    """Empty if the head makes no loss, even with eager attention."""
    ids = rows.inputs["input_ids"]
    marks = [getattr(eager.config, f"{x}_token_id", None) or -1 for x in ("image", "audio")]
    is_text = rows.real & ~torch.isin(ids, torch.tensor(marks, device=ids.device))
    inputs = rows.inputs | {"labels": ids.masked_fill(~is_text, -100)}
    has_routers = hasattr(eager.config.get_text_config(), ROUTER_FLAG)
    routed = [inputs | {ROUTER_FLAG: True}] if has_routers else []
    for each in *routed, inputs:  # DBRX and Granite fail on their own router loss in 5.17.
        with suppress(Exception):
            loss = eager(**each).loss
            return {name: Step(each, Results(loss.detach(), _gradients(eager, loss)))}
    return {}


def each_alone(eager, documents):
    """With a mask, since Moshi is not causal without one."""
    logits = [eager(**x, attention_mask=torch.ones_like(x["input_ids"])).logits for x in documents]
    assert [x.shape[:2] for x in logits] == [x["input_ids"].shape for x in documents]
    assert all(x.isfinite().all() for x in logits)
    return _results(eager, torch.cat(logits, 1).flatten(0, 1))


def text_calls(eager):
    """Positions count from 0, as in a pack. Left to themselves, RoBERTa's would start at 2."""
    (plain,) = texts([sum(LENGTHS)])
    whole, *documents = (x | {"position_ids": counting(x)} for x in (plain, *texts(LENGTHS)))
    alone, pack = each_alone(eager, documents), packed(documents)
    offsets = torch.tensor([0, *LENGTHS]).cumsum(0).int()
    # Llama 4's temperature counts padding on the left, in eager attention as in ours.
    left = [] if tunes_temperature(eager.config.get_text_config()) else [2]
    # transformers looks for documents only when there is neither a cache nor a mask.
    return {
        "dense": Call(packed([plain]), each_alone(eager, [plain])),
        "dense, padded": Call(padded(documents), alone),
        "packed": Call(pack, alone),
        "packed, no cache": Call(packed(documents, use_cache=False), alone),
        "packed, masked": Call(packed(documents, attention_mask=pack.real.long()), alone),
        "packed, by offsets": Call(packed(texts(LENGTHS), cu_seq_lens_q=offsets), alone),
        "CP": Call(packed([whole]), each_alone(eager, [whole]), True),
        "CP, padded": Call(padded(documents, left), alone, True),
        "CP, packed": Call(pack, alone, True),
        "CP, balanced": Call(packed(documents, cu_seq_lens_q=offsets), alone, True, "balanced"),
    } | _steps("trainer", eager, padded(texts([13, 6])))


def _positions(eager, document):
    """Those that the model gives itself, behind an axis that counts if there are several."""
    seen = {}
    with (
        decoder_of(eager).register_forward_pre_hook(lambda *x: seen.update(x[2]), with_kwargs=True),
        torch.no_grad(),
    ):
        eager(**document)
    if (axes := seen.get("position_ids")) is None or axes.dim() < 3:
        return counting(document)
    if len(axes) == 3:
        counted = torch.cat([counting(document)[None], axes])
        with suppress(RuntimeError), torch.no_grad():  # Cosmos 3 Edge takes no fourth axis.
            eager(**document, position_ids=counted)
            return counted
    return axes


def picture_calls(eager, documents, medium="pictures"):
    """The same calls serve for documents with "sounds"."""
    first, alone = each_alone(eager, documents[:1]), each_alone(eager, documents)
    placed = [x | {"position_ids": _positions(eager, x)} for x in documents]
    rows = padded(documents)
    # HunYuan-VL numbers pictures through the whole batch, so its rows are not as they are alone.
    is_numbered = eager.config.model_type == "hunyuan_vl"
    together = _results(eager, eager(**rows.inputs).logits[rows.real]) if is_numbered else alone
    return {
        medium: Call(packed(documents[:1]), first),
        f"{medium}, padded": Call(rows, together),
        f"packed {medium}": Call(packed(placed, use_cache=False), alone),
        f"CP {medium}": Call(packed(documents[:1]), first, True),
        f"CP {medium}, padded": Call(rows, together, True),
        f"CP {medium}, packed": Call(packed(placed), alone, True),
        **_steps(f"trainer {medium}", eager, rows),
    }


def sharded(inputs, group, layout="zigzag", names=PER_TOKEN):
    how = {"layout": layout, "cu_seqlens_padded": None}
    if layout == "balanced":
        how["cu_seqlens_padded"] = inputs["cu_seq_lens_q"]
    place = group.size(), group.rank()
    own = {x: shard(inputs[x], *place, seq_dim=-1, **how) for x in names if x in inputs}
    return inputs | own, how


def results_of(model, group, call, run=None):
    """`run` stands in for the model, such as a compiled one."""
    group, run = group if call.is_sharded else None, model if run is None else run
    set_context_parallel_group(model, group, layout=call.layout)
    if group is None:
        return _results(model, run(**call.batch.inputs).logits[call.batch.real])
    inputs, how = sharded(call.batch.inputs, group, call.layout)
    logits = gather(run(**inputs).logits, group, seq_dim=1, **how)
    found = _results(model, logits[call.batch.real], 1 / group.size())
    return found._replace(gradients=_summed(found.gradients, group))


def results_of_step(model, group, step):
    whole = WholeBatchModel(model, group, layout=None, wants_logits=False)
    try:
        loss = whole(**step.inputs).loss
        return Results(loss.detach(), _summed(_gradients(model, loss / group.size()), group))
    finally:
        whole.release()


def difference(found, expected):
    """In words, or "" if there is none."""
    error = (found.logits - expected.logits).abs().max() / expected.logits.abs().max()
    if not error < TOLERANCE:
        return f"the logits differ from eager's by {error:.0e}"
    # Some gradients, such as that of the keys' bias, are nothing but rounding.
    floor = 1e-3 * max(x.norm() for x in expected.gradients.values())
    for name, wanted in expected.gradients.items():
        error = (found.gradients[name].flatten() - wanted.flatten()).norm()
        if not (error := error / (wanted.norm() + floor)) < TOLERANCE:
            return f"the gradient of {name} differs from eager's by {error:.0e}"
    return ""


def wrong_loss(model, group, call):
    """The head's own loss under CP, against the cross-entropy of the expected logits."""
    set_context_parallel_group(model, group)
    whole = call.batch.inputs
    targets = shift_labels(whole["input_ids"], whole.get("position_ids"))
    labels = {"labels": targets, "shift_labels": targets}
    inputs, _ = sharded(whole | labels, group, names=(*PER_TOKEN, *labels))
    with torch.no_grad():
        loss = model(**inputs, num_items_in_batch=(targets != -100).sum()).loss
    dist.all_reduce(loss, group=group)
    expected = torch.nn.functional.cross_entropy(call.expected.logits, targets[0])
    return "" if abs(loss / expected - 1) < 1e-4 else f"the loss is {loss:.5f} for {expected:.5f}"


class _Squares(TorchFunctionMode):
    """Notices a softmax over pairs of tokens."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.count = tokens, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        self.count += name == "scaled_dot_product_attention"
        self.count += name == "softmax" and args[0].shape[-2:] == (self.tokens, self.tokens)
        return function(*args, **kwargs or {})


def own_attention(model, call):
    """In words, or "" if all attention over the text is ours."""
    set_context_parallel_group(model, None)

    def idle(q, k, v, *_, **__):
        return q.new_zeros(*q.shape[:-1], v.size(-1))

    with patch.object(functional, "attend", idle), _Squares(call.batch.real.size(1)) as squares:
        model(**call.batch.inputs)
    return f"it ran its own attention {squares.count} times" if squares.count else ""


def words_of(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def verdict_on(error):
    """A refusal comes from this package. Any other error leaves the user without a cause."""
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    is_ours = trace.tb_frame.f_globals["__name__"].startswith("te_cp_attention.")
    is_refusal = is_ours and isinstance(error, NotImplementedError | ValueError)
    return REFUSED if is_refusal else FAULT, words_of(error)


def _verdict(check, *arguments):
    try:
        fault = check(*arguments)
    except Exception as error:
        return verdict_on(error)
    return FAULT if fault else RIGHT, fault


def wrong_results(model, group, call):
    run = results_of_step if isinstance(call, Step) else results_of
    return difference(run(model, group, call), call.expected)


def verdicts(model, group, calls):
    """For each call, a verdict and its cause. The ranks share out those without CP."""
    found = {}
    for number, (name, call) in enumerate(calls.items()):
        if call.is_sharded or number % group.size() == group.rank():
            found[name] = _verdict(wrong_results, model, group, call)
    if found.get("dense") == (RIGHT, ""):
        found["dense"] = _verdict(own_attention, model, calls["dense"])
    if "CP, packed" in calls and "trainer" in calls:  # Some heads make no loss from labels.
        found["CP loss"] = _verdict(wrong_loss, model, group, calls["CP, packed"])
    return found
