"""Small Trainers as people write them, and what their training comes to."""

import copy
import random
from types import SimpleNamespace

import torch
import transformers
from torch.nn import functional

from autofit.api.results import Result
from autofit.hardware.budget import Budget
from autofit.programs.command import function_workload
from autofit.result import Candidate, SearchResult
from autofit.setup import Builder, Setup

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def batch(size, steps):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}


def fitted(workload, changes, own):
    best = Candidate(
        recipe={"method": "full", "batch_size": changes.batch_size, "grad_accum": changes.grad_accum}
    )
    found = {"best": best, "candidates": [best], "setup": changes, "own_setup": Setup(training=own)}
    return Result(SearchResult(budget=Budget(), workload=workload, **found))


def with_changes(build, own, new, **parts):
    return fitted(function_workload(Builder(build, None)), Setup(training=new, **parts), own).best.trainer()


def rows(label, count=29):
    """Of several lengths, and so many that an epoch ends in a short batch."""
    chance = random.Random(0)
    texts = [[chance.randrange(3, 30) for _ in range(chance.randrange(4, 12))] for _ in range(count)]
    return [{"input_ids": ids, "labels": label(ids)} for ids in texts]


def padded(rows):
    def pad(name, value):
        values = [torch.tensor(row[name]) for row in rows]
        if not values[0].dim():
            return torch.stack(values)
        return torch.nn.utils.rnn.pad_sequence(values, batch_first=True, padding_value=value)

    ids = pad("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": pad("labels", -100)}


def bert(head, **settings):
    config = transformers.BertConfig(vocab_size=30, **SIZES, **NO_DROPOUT, **settings)
    return getattr(transformers, f"Bert{head}")(config)


def llama(head="ForCausalLM", **settings):
    config = transformers.LlamaConfig(vocab_size=30, pad_token_id=0, **SIZES, **settings)
    return getattr(transformers, f"Llama{head}")(config)


def with_loss(loss):
    """A Trainer whose loss is `loss(outputs, labels, model)`."""

    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return loss(model(**inputs), labels, model)

    return OwnLoss


def contrastive(outputs, labels, model):
    first, second = outputs.last_hidden_state[:, 0], outputs.last_hidden_state[:, 1]
    return functional.cross_entropy(first @ second.T, torch.arange(len(first)))


def trainer_of(model, data, own, folder, kind=transformers.Trainer, collate=padded, **settings):
    """By plain gradient descent with no clipping, so that any error in a gradient shows in the weights."""
    settings = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_train_epochs": 2, **settings}
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        str(folder), **own, **{**quiet, **settings}, warmup_steps=2, remove_unused_columns=False
    )
    return kind(copy.deepcopy(model), arguments, collate, data)


def trained(trainer, **keywords):
    passes = []
    trainer.model.register_forward_pre_hook(
        lambda _, args, inputs: passes.append(len(inputs["input_ids"])), with_kwargs=True
    )
    trainer.train(**keywords)
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    return SimpleNamespace(
        passes=passes,
        weights=torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()]),
        **{name: [entry[name] for entry in log] for name in ("loss", "grad_norm", "learning_rate", "epoch")},
    )


def assert_same(changed, alone):
    assert (changed.learning_rate, changed.epoch) == (alone.learning_rate, alone.epoch)
    for name in ("loss", "grad_norm", "weights"):
        torch.testing.assert_close(getattr(changed, name), getattr(alone, name), rtol=1e-4, atol=1e-5)
