"""`balance_microbatches` trains as without it, while packs change their replica and their turn."""

import functools
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, rerun_state_machine

from examples import packed_step
from te_cp_attention import AttentionWork
from te_cp_attention.integrations.megatron import disable, enable
from te_cp_attention.integrations.megatron.steps.replicas import replica_of
from tests.integrations.megatron_core import layout_checks
from tests.support.megatron_core import dealt, hybrids, packs, steps, token_by_token
from tests.support.megatron_core.dealt import EVERY_PACK, loaded, loader, own_packs, run
from tests.support.megatron_core.layers import raises

token_by_token.install()

KEY = {"balance_microbatches": True}
TWO_LAYERS = {"num_layers": 2}


@functools.cache
def _stock(layers):
    return packs.on_each_document(packs.config_for(num_layers=layers), EVERY_PACK)


def _assert_close(found, expected):
    for name, x in expected.items():
        assert (found[name] - x).norm() <= 1e-4 * x.norm(), name


def _assert_as_stock(found, expected):
    errors = packs.errors(dealt.over_replicas(found), expected)
    assert max(errors.values()) < 1e-4, errors


def _match_stock(layout=None, num_layers=2, iterator=loader, **sizes):
    expected = _stock(num_layers)
    enable(KEY | ({"layout": layout} if layout else {}))
    chunks = packs.model_for(packs.config_for(num_layers=num_layers, **sizes))
    with dealt.packs_trained_on(chunks[-1]) as seen:
        found = run(chunks, [iterator(own_packs()) for _ in chunks])
    dealt.assert_traded(seen)
    _assert_as_stock(found, expected)


def _match_without_the_key(step, **fields):
    """`step(chunks)` runs it, and gives this rank's results."""
    results = []
    for block in {}, KEY:
        enable(block)
        chunks = packs.model_for(packs.config_for(**TWO_LAYERS | fields))
        results.append(dealt.over_replicas(step(chunks)))
        disable()
    _assert_close(*results)
    assert not all(torch.equal(x, results[1][name]) for name, x in results[0].items())


def check_two_replicas_with_cp():
    with steps.announcements() as lines:
        _match_stock("balanced", cp=2)
    assert any("would wait for" in line for line in lines) == (dist.get_rank() == 0)


def check_two_replicas_with_a_pipeline():
    _match_stock(pp=2)


def check_zigzag():
    _match_stock(cp=2)


def check_interleaved_stages():
    _match_stock(num_layers=4, pp=2, vpp=2)


def check_tensor_parallel_ranks_that_have_no_iterator():
    sizes = {"tensor_model_parallel_size": 2}
    _match_without_the_key(lambda chunks: run(chunks, [loader(own_packs())]), **sizes)


def check_experts_with_their_losses_and_multi_token_prediction():
    fields = {"num_moe_experts": 4, "moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.1}
    fields |= {"moe_token_dispatcher_type": "allgather", "moe_grouped_gemm": False}
    fields |= {"mtp_num_layers": 1, "cp": 2}
    with layout_checks.experts_without_te(), layout_checks.multi_token_prediction_without_te():
        _match_without_the_key(lambda chunks: run(chunks, [loader(own_packs())]), **fields)


def check_two_rows_in_a_microbatch():
    def step(chunks):
        rows = [loaded(lengths) for lengths in own_packs()]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        batches = ({key: torch.cat([a[key], b[key]]) for key in a} for a, b in pairs)
        return run(chunks, [batches], turns=2, rows=2)

    _match_without_the_key(step, cp=2)


def check_middle_stages_that_read_nothing_and_batches_of_unequal_rows():
    """Without offsets, only a batch's size tells its work. An idle iterator must stay unread."""

    def forward(data, chunk):
        if not (chunk.pre_process or chunk.post_process):
            return chunk(None, None, None), None
        batch = next(data)
        return packs.call(chunk, batch, None), lambda x: (
            x.sum(),
            torch.tensor(1),
            x.sum().detach(),
        )

    def step(chunks):
        lengths = ([60, 8, 50, 40], [12, 30, 16, 20])[parallel_state.get_data_parallel_rank()]
        iterators = [iter(packs.documents_of(lengths)) for _ in chunks]
        found = run(chunks, iterators, forward=forward)
        for chunk, iterator in zip(chunks, iterators, strict=True):
            assert len(list(iterator)) == 4 * (not (chunk.pre_process or chunk.post_process))
        return found

    with steps.announcements() as lines:
        _match_without_the_key(step, num_layers=4, pp=2, vpp=2, variable_seq_lengths=True)
    assert sum("finds no cu_seqlens" in line for line in lines) == (dist.get_rank() == 0)


def check_a_stream_that_refills_its_tensors():
    def refilling(lengths_of_packs):
        batch = loaded([packs.TOTAL])
        for each in loader(lengths_of_packs):
            for key, x in each.items():
                batch[key].copy_(x)
            yield batch

    _match_stock(pp=2, iterator=refilling)


def check_pictures_travel_with_their_pack():
    def with_pictures(lengths):
        pictures = [torch.full((3, n, 2), float(n)) for n in lengths]
        return loaded(lengths) | {"pictures": pictures, "names": {"of": list(lengths)}}

    def forward(data, chunk):
        batch = next(data)
        lengths = [n for n in batch["cu_seqlens"][0].diff().tolist() if n]
        assert [int(x.mean()) for x in batch["pictures"]] == batch["names"]["of"] == lengths
        return packed_step.forward_step(iter([batch]), chunk, shape=(1, packs.TOTAL))

    enable(KEY)
    chunks = packs.model_for(packs.config_for(pp=2, **TWO_LAYERS))
    with dealt.packs_trained_on(chunks[0]) as seen:
        run(chunks, [map(with_pictures, own_packs())], forward=forward)
    dealt.assert_traded(seen)


def check_a_rerun_repeats_the_step():
    enable(KEY)
    chunks = packs.model_for(packs.config_for(pp=2, **TWO_LAYERS))
    machine = mock.Mock(get_mode=lambda: rerun_state_machine.RerunMode.VALIDATE_RESULTS)
    with mock.patch.object(rerun_state_machine, "get_rerun_state_machine", lambda: machine):
        data = rerun_state_machine.RerunDataIterator(loader(own_packs() * 2))
        first = {name: x.clone() for name, x in run(chunks, [data]).items()}
        data.rewind()
        second = run(chunks, [data])
    assert all(torch.equal(x, second[name]) for name, x in first.items())
    assert len(list(data.iterable)) == 4


def check_a_resumed_run_with_a_short_last_step_ends_on_the_same_weights():
    turns = 4, 3, 2

    def weights_after(first, last, state=None):
        """As a new process would, which skips the batches of the steps before."""
        enable(KEY)
        (chunk,) = chunks = packs.model_for(packs.config_for(pp=2, **TWO_LAYERS))
        chunk.load_state_dict(state or chunk.state_dict())
        stream = itertools.islice(itertools.cycle(own_packs()), sum(turns[:first]), sum(turns))
        data, optimizer = loader(stream), torch.optim.SGD(chunk.parameters(), lr=1e-3)
        for count in turns[first:last]:
            run(chunks, [data], turns=count)
            optimizer.step()
        assert len(list(data)) == sum(turns[last:])
        disable()
        return chunk.state_dict()

    whole, resumed = weights_after(0, 3), weights_after(1, 3, weights_after(0, 1))
    assert all(torch.equal(x, resumed[name]) for name, x in whole.items() if torch.is_tensor(x))


def check_data_that_ends_within_a_step_ends_where_it_did():
    enable(KEY)
    chunks = packs.model_for(packs.config_for(cp=2, **TWO_LAYERS))
    with dealt.packs_trained_on(chunks[0]) as seen, raises(StopIteration, ""):
        run(chunks, [loader(own_packs())], turns=5)
    dealt.assert_traded(seen)


def check_evaluation_and_a_step_of_one_microbatch_run_as_they_came():
    enable(KEY)
    chunks = packs.model_for(packs.config_for(cp=2, **TWO_LAYERS))
    with dealt.packs_trained_on(chunks[0]) as seen, steps.announcements() as lines:
        run(chunks, [loader(own_packs())], forward_only=True)
        data = loader(own_packs())
        for _ in range(2):
            run(chunks, [data], turns=1)
    assert seen == [*own_packs(), *own_packs()[:2]]
    assert sum("cannot help" in line for line in lines) == (dist.get_rank() == 0)


def _work(**fields):
    return replica_of(packs.model_for(packs.config_for(**fields)), None).work


def check_the_work_is_the_whole_models_however_it_is_split():
    enable(KEY)
    fields = {"window_size": (7, 0), "window_attn_skip_freq": 4}
    whole = _work(**fields)
    assert set(whole.attention) == {AttentionWork(3, 4, 8, 8, 8), AttentionWork(1, 4, 8, 8)}
    # Four layers of attention and MLP, the output layer, and nine norms with a bias.
    assert whole.parameters == 4 * (32 * 64 + 32 * 32 + 2 * 32 * 48) + 32 * 64 + 9 * 64
    split = _work(pp=2, vpp=2, tensor_model_parallel_size=2, **fields)
    assert (split.parameters, set(split.attention)) == (whole.parameters, set(whole.attention))


def check_the_work_of_experts_latent_attention_and_recurrent_layers():
    enable(KEY)
    experts = {"num_moe_experts": 8, "moe_router_topk": 2, "moe_grouped_gemm": False}
    experts["moe_token_dispatcher_type"] = "allgather"
    # In each layer, a second MLP and the router.
    assert _work(**experts).parameters - _work().parameters == 4 * (2 * 32 * 48 + 8 * 32)
    layout_checks.allow_latent_attention_without_te()
    assert _work(**layout_checks.LATENT).attention == (AttentionWork(2, 4, 24, 8),)
    chunks = hybrids.model_for("gpt:GGG*", hybrids.config_for("gpt:GGG*", cp=2))
    assert replica_of(chunks, None).work.attention == (AttentionWork(1, 4, 8, 8),)
