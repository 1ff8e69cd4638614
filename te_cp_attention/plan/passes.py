"""Write waves and their stages out as a forward and a backward list of steps.

With `CUDA_DEVICE_MAX_CONNECTIONS=1`, a transfer that is posted right after another holds up the
next kernel until the first is done. A backward stage has two, the next fetch and the last return,
so large stages run in two halves of their heads, with one transfer posted before each.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from .heads import Trade, Wave
from .keys import Stage
from .problem import Strategy, Tensors
from .program import (
    BIAS,
    DLSE,
    DOUT,
    HIDDEN,
    Attend,
    AttendBackward,
    Deal,
    Fill,
    K,
    Place,
    Program,
    Q,
    Sink,
    Spread,
    Step,
    V,
)
from .runs import Rows
from .tiling import Call
from .writer import Exchange, Overlap, Sum, Writer, merge, one_ahead, overlap_of

# Queries times heads. Half as many still fill an H100 four times over.
HALVED_FROM = 1 << 17
_CALLS_PER_WAVE = 1 << 17

Places = dict[str, Place]  # by name: q, k, v, bias, hidden, out, lse, dout, dlse
_KEYS = "k", "v"


def _results_like(x: Places) -> tuple[Place, Place]:
    q = x["q"]
    return Place(-1, *q[1:4], x["v"].dim), Place(-1, *q[1:4], 0, "sum")


class _Attention:
    """One wave's schedule, on the tensors that the rank holds for it."""

    def __init__(self, w: Writer, tensors: Tensors, wave: Wave, number: int) -> None:
        self.w, self.tensors, self.first_head = w, tensors, wave.first_head
        self.stages, self.shapes = wave.schedule
        numbers = count(number * _CALLS_PER_WAVE)
        self.numbers = [[next(numbers) for _ in stage.calls] for stage in self.stages]
        self.halo: list[Place] = []
        self.row_overlap = Overlap.NONE

    def _with_keys(self, x: Places) -> Iterator[tuple[int, Stage, list[Place]]]:
        own, kept = [x["k"], x["v"]], self.halo

        def post(item: tuple[int, Stage]) -> Exchange | None:
            route = item[1].route
            if route is None or kept:
                return None
            exchange = Exchange(self.w, route, own)
            for part, source in zip(exchange.parts, own, strict=True):
                self.w.copy(part, source.at(route.rows))
            return exchange.post()

        for (at, stage), exchange in one_ahead(enumerate(self.stages), post):
            keys = own if stage.route is None else exchange.wait() if exchange else kept
            self.halo = keys if stage.saved else self.halo
            yield at, stage, keys

    def _inputs_of(self, call: Call, x: Places) -> Places:
        taken = self.w.taken
        return {name: taken(x[name], call.keys if name in _KEYS else call.rows) for name in x}

    def forward(self, x: Places) -> Places:
        w, rows = self.w, [call.rows for stage in self.stages for call in stage.calls]
        self.row_overlap = overlap_of(rows, x["q"].tokens)
        out, lse = (Sum(w, like, self.row_overlap) for like in _results_like(x))
        for at, stage, (k, v) in self._with_keys(x):
            for number, call in zip(self.numbers[at], stage.calls, strict=True):
                inputs = self._inputs_of(call, x | {"k": k, "v": v})
                made = w.named(out.like, call.rows.count), w.named(lse.like, call.rows.count)
                w.steps.append(Attend(call, number, self.first_head, *made, **inputs))
                merge(out, lse, call.rows, *made)
        totals = out.started(0), lse.started(-np.inf)
        if self.tensors.sinks:
            w.steps.append(Sink(self.first_head, *totals))
        return {"out": out.result(), "lse": totals[1]}

    def _is_halved(self, x: Places) -> bool:
        """Dropout must repeat the forward's calls, and a pack's stages are bound by the host."""
        q, fetches = x["q"], sum(stage.route is not None for stage in self.stages)
        is_plain = not (self.tensors.dropout or self.tensors.is_positional)
        is_large = q.tokens * q.batch * q.heads >= HALVED_FROM and x["k"].heads % 2 == 0
        return is_plain and is_large and fetches > 1 and not self.shapes[0].varlen

    def backward(self, x: Places) -> Places:
        """Each stage's keys come again, and their gradients go straight to the owners."""
        w, dbias = self.w, None
        # Saved keys need no fetch to be hidden, so the rank's own come last and hide the return.
        # That holds their gradients through the largest call, which a dense halo's are not worth.
        own_last = bool(self.halo) and self.stages[0].route is None and self.shapes[0].varlen
        if self.tensors.sinks:
            w.steps.append(Sink(self.first_head, x["out"], x["lse"], x["dout"], x.get("dlse")))
        if self.tensors.bias_gradient:
            dbias = w.new(x["bias"], x["bias"].tokens)
            w.steps.append(Fill(dbias, 0))
        own_terms = [
            rows
            for stage in self.stages
            for rows in ([stage.route.rows] if stage.route else [call.keys for call in stage.calls])
        ]
        overlaps = self.row_overlap, *[overlap_of(own_terms, x["k"].tokens)] * 2
        wholes = [w.new(x[name], x[name].tokens) for name in "qkv" if self._is_halved(x)]

        def part_for(half: int | None) -> _Part:
            into = [_of(whole, half) for whole in wholes] if wholes else [None] * 3
            likes = [_of(x[name], half) for name in "qkv"]
            return _Part(half, list(map(partial(Sum, w), likes, overlaps, into)))

        *early, late = parts = [part_for(half) for half in ((0, 1) if wholes else (None,))]

        held_back: list[tuple[Rows, Place]] = []

        def run(part: _Part, at: int, keys: list[Place], key_sums: list[Sum]) -> None:
            y = x | {"k": keys[0], "v": keys[1]}
            y = (
                {name: place.half(part.half) for name, place in y.items()}
                if part.half is not None
                else y
            )
            for number, call in zip(self.numbers[at], self.stages[at].calls, strict=True):
                inputs = self._inputs_of(call, y)
                dq, dk, dv = (w.named(y[name], inputs[name].selected) for name in "qkv")
                w.steps.append(
                    AttendBackward(call, number, self.first_head, dq, dk, dv, dbias, **inputs)
                )
                held_back.append((call.rows, dq))
                # The dQ of saved keys waits for that of all rows, which then holds the sum.
                while held_back and not (own_last and at):
                    part.sums[0].add(*held_back.pop())
                key_sums[0].add(call.keys, dk)
                key_sums[1].add(call.keys, dv)

        def run_fetched(part: _Part, at: int, keys: list[Place], going: Exchange) -> None:
            stage = self.stages[at]
            overlap = overlap_of([x.keys for x in stage.calls], keys[0].tokens, stage.uses_all)
            sums = [
                Sum(w, each, overlap, each) for each in (_of(p, part.half) for p in going.parts)
            ]
            run(part, at, keys, sums)
            for total in sums:
                total.result()

        def settle(returning: list[Exchange]) -> None:
            for exchange in returning:
                arrived = exchange.wait()
                for part in parts:
                    for total, term in zip(part.sums[1:], arrived, strict=True):
                        total.add(exchange.route.rows, _of(term, part.half))

        ready: list[Exchange] = []
        for at, stage, keys in self._with_keys(x):
            if stage.route is None:
                if not own_last:
                    run(parts[0], at, keys, parts[0].sums[1:])
                continue
            going = Exchange(w, stage.route, keys, back=True)
            for part in early:
                run_fetched(part, at, keys, going)
            returning, ready = [exchange.post() for exchange in ready], [going]
            run_fetched(late, at, keys, going)
            settle(returning)
        returning = [exchange.post() for exchange in ready]
        if wholes or own_last:  # What is left of the rank's own keys hides the last return.
            run(late, 0, [x["k"], x["v"]], late.sums[1:])
        for term in held_back:
            late.sums[0].add(*term)
        results = [part.sums[0].result() for part in parts]  # while the last gradients travel
        settle(returning)
        results += [total.result() for part in parts for total in part.sums[1:]]
        return dict(zip("qkv", wholes or results, strict=True)) | ({"bias": dbias} if dbias else {})


class _Part(NamedTuple):
    half: int | None  # of the heads; None is all
    sums: list[Sum]  # dQ, dK and dV


def _of(x: Place, half: int | None) -> Place:
    return x if half is None else x.half(half)


_Trading = list[tuple[Exchange, dict[str, Trade]]]


def _exchanges(
    w: Writer, wave: Wave, x: Places, back: bool
) -> Iterator[tuple[Exchange, dict[str, Trade]]]:
    """The messages for the local tensors `x`, each with the trades of its parts."""
    assert wave.trades is not None
    messages: dict[object, dict[str, Trade]] = {}
    for name, place in x.items():
        trade = wave.trades[name in _KEYS]
        if place.heads != trade.deal.heads:  # A bias that all heads share goes to every rank.
            ranks = trade.deal.ranks
            trade = Trade(trade.route, Deal(1, ranks, ranks, 1), range(1))
        messages.setdefault((trade.route.order, place.dtype, place.batch), {})[name] = trade
    for trades in messages.values():
        likes = [Place(*x[name][:3], len(t.slots), *x[name][4:6]) for name, t in trades.items()]
        yield Exchange(w, next(iter(trades.values())).route, likes, back), trades


def _post_to_heads(w: Writer, wave: Wave, x: Places) -> _Trading:
    trading = []
    for exchange, trades in _exchanges(w, wave, x, back=False):
        for part, (name, (route, deal, slots)) in zip(exchange.parts, trades.items(), strict=True):
            w.steps.append(Spread(part, x[name].at(route.rows), deal, slots.start))
        trading.append((exchange.post(), trades))
    return trading


def _wait_for_heads(w: Writer, trading: _Trading) -> Places:
    moved = {}
    for exchange, trades in trading:
        assert exchange.route.order is not None
        for name, part in zip(trades, exchange.wait(), strict=True):
            moved[name] = w.new(part, part.tokens)
            w.copy(moved[name].at(exchange.route.order), part)
    return moved


def _post_to_tokens(w: Writer, wave: Wave, moved: Places, targets: Places) -> _Trading:
    trading = []
    for exchange, trades in _exchanges(w, wave, targets, back=True):
        assert exchange.route.order is not None
        for name, part in zip(trades, exchange.parts, strict=True):
            w.copy(part, moved[name].at(exchange.route.order))
        trading.append((exchange.post(), trades))
    return trading


def _wait_for_tokens(w: Writer, trading: _Trading, targets: Places) -> None:
    for exchange, trades in trading:
        for part, (name, (route, deal, slots)) in zip(exchange.wait(), trades.items(), strict=True):
            w.steps.append(Spread(part, targets[name].at(route.rows), deal, slots.start, back=True))


def _traded_forward(
    w: Writer, waves: list[Wave], attentions: list[_Attention], x: Places, with_lse: bool
) -> tuple[Places, list[Places]]:
    """The results in the caller's layout, and each wave's tensors."""
    likes = zip(("out", "lse")[: 1 + with_lse], _results_like(x), strict=False)
    local, held, returning = (
        {name: w.new(like, like.tokens) for name, like in likes},
        [],
        _Trading(),
    )
    arrivals = one_ahead(waves, lambda wave: _post_to_heads(w, wave, x))
    for attention, (wave, arriving) in zip(attentions, arrivals, strict=True):
        moved = _wait_for_heads(w, arriving)
        held.append(moved | attention.forward(moved))
        earlier, returning = returning, _post_to_tokens(w, wave, held[-1], local)
        _wait_for_tokens(w, earlier, local)
    _wait_for_tokens(w, returning, local)
    return local, held


def _traded_backward(
    w: Writer, waves: list[Wave], attentions: list[_Attention], x: Places, held: list[Places]
) -> Places:
    again = {name: place for name, place in x.items() if name not in held[0]}
    local, returning = Places(), _Trading()
    arrivals = one_ahead(waves, lambda wave: _post_to_heads(w, wave, again))
    for attention, kept, (wave, arriving) in zip(attentions, held, arrivals, strict=True):
        gradients = attention.backward(kept | _wait_for_heads(w, arriving))
        # Allocated late, once the kernel's workspace is free again.
        local = local or {name: w.new(x[name], x[name].tokens) for name in gradients}
        earlier, returning = returning, _post_to_tokens(w, wave, gradients, local)
        _wait_for_tokens(w, earlier, local)
    _wait_for_tokens(w, returning, local)
    return local


def _inputs(tensors: Tensors, rows: int, keys: int, all_keys: int) -> Places:
    batch, heads, kv_heads, qk_dim, v_dim = tensors[:5]
    x = {
        "q": Place(Q, rows, batch, heads, qk_dim),
        "k": Place(K, keys, batch, kv_heads, qk_dim),
        "v": Place(V, keys, batch, kv_heads, v_dim),
    }
    if tensors.bias is not None:
        x["bias"] = Place(BIAS, rows, *tensors.bias, all_keys, "bias")
    if tensors.hidden is not None:
        x["hidden"] = Place(HIDDEN, rows, *tensors.hidden, all_keys, "bool")
    return x


def write_program(
    strategy: Strategy, tensors: Tensors, waves: list[Wave], rows: int, keys: int, size: int
) -> Program:
    """`rows` and `keys` are one of `size` ranks' shares."""
    w, x = Writer(), _inputs(tensors, rows, keys, keys * size)
    attentions = [_Attention(w, tensors, wave, at) for at, wave in enumerate(waves)]
    trades, held = waves[0].trades, list[Places]()
    if trades is None:
        results = attentions[0].forward(x)
    else:
        # A trade that repeats nothing leaves a rank a share as large as its own, so backward keeps
        # that share instead of moving it again. It is all that is saved, so no halo is.
        stays = ("q", "out", "lse") * trades[0].deal.is_exact + _KEYS * trades[1].deal.is_exact
        with_lse = tensors.return_lse or "lse" not in stays
        results, held = _traded_forward(w, waves, attentions, x, with_lse)
        held = [{name: each[name] for name in stays} for each in held]
        for attention in attentions:
            attention.halo = []

    def write_backward() -> tuple[list[Step], list[Place]]:
        w.steps, (dout, dlse) = [], _results_like(x)
        given = {"dout": Place(DOUT, *dout[1:])} | x | results
        given |= {"dlse": Place(DLSE, *dlse[1:])} if tensors.return_lse else {}
        if trades is None:
            return w.steps, list(attentions[0].backward(given).values())
        return w.steps, list(_traded_backward(w, waves, attentions, given, held).values())

    saved = [place for name, place in (x | results).items() if not held or name not in held[0]]
    saved += [place for each in held for place in each.values()]
    if halo := attentions[0].halo:
        if attentions[0].stages[0].saved:  # It holds the rank's own keys too.
            saved = [place for place in saved if place.buffer not in (K, V)]
        saved.append(halo[0]._replace(heads=1, dim=sum(part.heads * part.dim for part in halo)))
    demands = []
    for schedule, _, both in waves:
        heads, kv_heads = (len(both[0].slots), len(both[1].slots)) if both else tensors[1:3]
        demands += [(shape, heads, kv_heads) for shape in schedule.shapes]
    ends = results["out"], results.get("lse"), saved
    return Program(strategy, tensors, w.steps, *ends, demands, write_backward)
