"""Models whose loss is wrong on shards: it shifts labels by hand, and adds a term of whole rows."""

import torch
from transformers import LlamaForCausalLM, PreTrainedModel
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


class Holder(PreTrainedModel):
    """transformers does not look for a decoder under the name that this one gives it."""

    _supports_sdpa = _supports_attention_backend = True

    def __init__(self, model):
        super().__init__(model.config)
        self.lm = model
        self.post_init()

    def get_input_embeddings(self):
        return self.lm.get_input_embeddings()

    def forward(self, input_ids, labels=None, attention_mask=None, position_ids=None):
        return {"loss": by_hand(self.lm(input_ids, attention_mask, position_ids).logits, labels)}


class Logging(Wrapper):
    """It keeps a layer's output, as a logger would."""

    def __init__(self, model):
        super().__init__(model)
        mlp = model.model.layers[0].mlp
        mlp.register_forward_hook(lambda _, __, output: vars(self).update(tapped=output))


class Tapping(Logging):
    def forward(self, input_ids, labels=None, **others):
        output = super().forward(input_ids, labels, **others)
        return {"loss": output["loss"] + self.tapped.square().mean()}


class ReadingPadding(Wrapper):
    def forward(self, input_ids, labels=None, **others):
        output = super().forward(input_ids, labels, **others)
        return {"loss": output["loss"] + output["logits"].logsumexp(-1).square().mean()}


class Dropping(Wrapper):
    def forward(self, input_ids, labels=None, **_):
        return super().forward(input_ids, labels)


def hooked(model):
    model.register_forward_hook(lambda _, __, x: type(x)(loss=x.loss + x.logits.square().mean()))
    return model
