"""Models whose loss is wrong on shards: it shifts labels by hand, and adds a term of whole rows."""

import torch
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput


def by_hand(logits, labels, **_):
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return loss + logits[:, 0].square().mean()


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.config, self.language_model = model.config, model
        self.scale = torch.nn.Parameter(torch.ones(model.config.vocab_size))

    def forward(self, input_ids, labels=None, **others):
        logits = self.language_model(input_ids=input_ids, **others).logits * self.scale
        loss = {} if labels is None else {"loss": by_hand(logits, labels)}
        return loss | {"logits": logits}


class Subclass(LlamaForCausalLM):
    """It hands on no marker of documents but the mask and the positions."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, **_):
        logits = super().forward(input_ids, attention_mask, position_ids).logits
        targets = input_ids if labels is None else labels
        return CausalLMOutput(loss=by_hand(logits, targets), logits=logits)


def subclassed(model):
    model.__class__ = Subclass
    return model


def with_loss_function(model):
    model.loss_function = by_hand
    return model
