"""Take a step's batches while they are on the CPU: deal them, and plan each one ahead.

A trainer reads a whole step before it runs any of it. It then waits for the GPU after each batch,
to look at the loss. So the next batch is planned just before that, behind the queued backward.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch.distributed as dist

from ....adapters.transformers_sparse import tokens_chosen
from ....ahead import plan_ahead
from ....config import Config
from ....partition import Partition
from ...dealer import Dealer
from ..inputs import Call, shape_of
from ..translation import translate
from .batches import pack_on_host
from .cuts import cut_of
from .dealing import dealer_of, refuse_to_deal
from .swap import head_of
from .work import DecoderWork, work_of


@dataclass(eq=False)
class Feed:
    trainer: Any
    settings: Config
    dealer: Dealer | None = None
    work: DecoderWork | None = None  # only during an epoch whose batches we take
    waiting: deque[dict[str, Any]] = field(default_factory=deque)  # CPU batches after this one

    def run_epoch(self, plain: Call, /, *args: Any, **kwargs: Any) -> Any:
        from accelerate.data_loader import DataLoaderShard

        if self.settings.balance_microbatches:
            refuse_to_deal(self.trainer)  # The script may have changed it since it was built.
            self.dealer = self.dealer or dealer_of(self.trainer)
        loader = kwargs.get("train_dataloader")
        with ExitStack() as undo:
            if is_on_host := isinstance(loader, DataLoaderShard):
                undo.callback(setattr, loader, "device", loader.device)
                loader.device = None
            if is_on_host or self.dealer is not None:
                self.work = work_of(head_of(self.trainer.model))
                undo.callback(setattr, self, "work", None)
                undo.callback(self.waiting.clear)
            return plain(*args, **kwargs)

    def get_batch_samples(
        self, plain: Call, /, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        from accelerate.utils import send_to_device

        if self.work is None:
            return plain(epoch_iterator, num_batches, device)
        # Only dispatched batches come on the GPU, and their broadcast has waited for it already.
        batches = send_to_device(list(islice(epoch_iterator, num_batches)), "cpu")
        if self.dealer is not None:
            head = head_of(self.trainer.model)
            batches = self.dealer.dealt(batches, [self.work.of_batch(x, head) for x in batches])
        self.waiting.clear()
        self.waiting.extend(map(dict, batches[1:]))  # A `BatchEncoding` moves in place.
        moved = send_to_device(batches, device, self.trainer.accelerator.non_blocking)
        return plain(iter(moved), num_batches, device)

    def plan_next(self, group: dist.ProcessGroup) -> None:
        """For each kind of layer. The blocks of pictures are not known yet, and so planned late."""
        if self.work is None or not self.waiting or self.settings.plan_ahead is False:
            return
        batch, head = self.waiting.popleft(), head_of(self.trainer.model)
        if (pack := pack_on_host(batch, head)) is None:
            return
        layout, top_k = self.settings.layout, tokens_chosen(head.config)
        whole = cut_of(pack, shape_of(batch), group, layout, top_k).batch
        for rule in self.work.rules:
            part = translate(rule, whole, whole.tokens, whole.tokens).mask
            assert isinstance(part, Partition)
            plan_ahead(part)
