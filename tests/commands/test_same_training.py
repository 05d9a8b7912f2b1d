"""With another micro-batch, a user's Trainer has the gradients, steps, samples and rates that it has alone."""

import numpy
import pytest
import torch
import transformers
from own_training import (
    assert_same,
    batch,
    bert,
    contrastive,
    llama,
    padded,
    rows,
    trained,
    trainer_of,
    with_changes,
    with_loss,
)
from torch.nn import functional

from autofit.errors import BadInput

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0])


def of_class(ids):
    return ids[0] % 3


def some_tokens(ids):
    """A sample may have no label at all."""
    return [token if token % 4 == 0 else -100 for token in ids]


def next_tokens(outputs, labels, **keywords):
    return functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **keywords)


def masked_mean(outputs, labels, _):
    scored = labels[:, 1:].reshape(-1) != -100
    return next_tokens(outputs, labels, reduction="none").sum() / scored.sum()


def focal(outputs, labels, model):
    each = functional.cross_entropy(outputs.logits, labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean() + 0.01 * model.classifier.weight.square().sum()


def distilled(outputs, labels, _):
    teacher = functional.one_hot(labels, 3) * 0.7 + 0.1
    soft = functional.kl_div(outputs.logits.log_softmax(-1), teacher, reduction="batchmean")
    return (soft + functional.cross_entropy(outputs.logits, labels)) / 2


def logged(outputs, labels, _):
    assert labels.max() < 3
    loss = functional.cross_entropy(outputs.logits, labels, label_smoothing=0.2)
    print(loss.item())
    return loss


def pairs(rows):
    """Two rows for each sample, the better ones first, as for DPO."""
    return padded(rows + [{**row, "input_ids": row["input_ids"][::-1]} for row in rows])


def preferred(outputs, labels, _):
    better, worse = outputs.logits[:, 0].chunk(2)
    return -functional.logsigmoid(better - worse).mean()


class OwnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 8, collate_fn=self.data_collator)


class OwnSchedule(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        steps = 2 * -(-len(self.train_dataset) // self.args.per_device_train_batch_size)
        self.lr_scheduler = transformers.get_linear_schedule_with_warmup(self.optimizer, 1, steps)
        return self.lr_scheduler


def classifier():
    return bert("ForSequenceClassification", num_labels=3)


def case(model, label, loss=None, **settings):
    return model, label, settings | ({"kind": with_loss(loss)} if loss else {})


SPLIT = {
    "classifier": case(classifier, of_class),
    "decoder-classifier": case(lambda: llama("ForSequenceClassification", num_labels=3), of_class),
    "regression": case(lambda: bert("ForSequenceClassification", num_labels=1), lambda ids: ids[0] / 30),
    "tagger": case(lambda: bert("ForTokenClassification", num_labels=30), some_tokens),
    "language-model": case(llama, list),
    "label-smoothing": case(classifier, of_class, label_smoothing_factor=0.1),
    "own-token-mean": case(llama, list, lambda outputs, labels, _: next_tokens(outputs, labels)),
    "own-token-sum": case(llama, list, lambda out, labels, _: 0.1 * next_tokens(out, labels, reduction="sum")),
    "own-mean-with-padding": case(llama, list, lambda out, labels, _: next_tokens(out, labels, reduction="none").mean()),
    "own-masked-mean": case(llama, lambda ids: [4, 4, *some_tokens(ids[2:])] if ids[0] % 2 else [-100] * len(ids), masked_mean),
    "own-picked-mean": case(llama, list, lambda out, labels, _: out.logits[labels > 9].logsumexp(-1).mean()),
    "class-weights": case(classifier, of_class, lambda out, labels, _: functional.cross_entropy(out.logits, labels, CLASS_WEIGHTS)),
    "smoothed-and-logged": case(classifier, of_class, logged),
    "focal-with-penalty": case(classifier, of_class, focal),
    "distillation": case(classifier, of_class, distilled),
    "pairs": case(classifier, of_class, preferred, collate=pairs),
    "own-loader": case(classifier, of_class, kind=OwnLoader),
    "own-schedule": case(classifier, of_class, kind=OwnSchedule),
    "drop-last": case(classifier, of_class, dataloader_drop_last=True),
}  # fmt: skip


def both(model, label, settings, own, new, folder, **parts):
    torch.manual_seed(0)
    model = model()

    def build():
        return trainer_of(model, rows(label), own, folder, **settings)

    return trained(with_changes(build, own, new, **parts)), trained(build())


@pytest.mark.slow
@pytest.mark.parametrize(("own", "new"), [((8, 1), (1, 8)), ((8, 2), (4, 4))], ids=["8x1-1x8", "8x2-4x4"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_smaller_micro_batch_is_the_same_training(name, own, new, tmp_path):
    changed, alone = both(*SPLIT[name], batch(*own), batch(*new), tmp_path)
    assert_same(changed, alone)
    assert max(changed.passes) * own[0] == max(alone.passes) * new[0]
    if name not in ("tagger", "own-masked-mean"):  # There a part with no label runs on another's samples.
        assert sum(changed.passes) == sum(alone.passes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", "regression", "language-model", "own-schedule"])
def test_a_larger_micro_batch_is_the_same_training(name, tmp_path):
    changed, alone = both(*SPLIT[name], batch(2, 4), batch(8, 1), tmp_path)
    assert_same(changed, alone)
    assert (sum(changed.passes), max(changed.passes)) == (sum(alone.passes), 4 * max(alone.passes))


def with_batch_norm():
    model = classifier()
    model.dropout = torch.nn.BatchNorm1d(16)
    return model


def first(outputs):
    return outputs.last_hidden_state[:, 0]


def dice(outputs, labels, _):
    chances = outputs.logits.softmax(-1)[:, 0]
    return 1 - (chances * labels).sum() / (chances.sum() + labels.sum())


def one_by_one(outputs, labels, _):
    return torch.stack(
        [functional.cross_entropy(outputs.logits[at], labels[at]) for at in range(len(labels))]
    ).mean()


def by_group(outputs, labels, _):
    return sum(
        functional.cross_entropy(outputs.logits[part], labels[part]) for part in (labels < 2, labels < 3)
    )


def with_rare_term(outputs, labels, _):
    return functional.cross_entropy(outputs.logits, labels) * (2 if (labels == 2).any() else 1)


def balanced(outputs, labels, _):
    return functional.cross_entropy(
        outputs.logits, labels, 1 / (1 + torch.tensor(numpy.bincount(labels.numpy(), minlength=3)))
    )


def warming_up(outputs, labels, model):
    model.calls = getattr(model, "calls", 0) + 1
    return functional.cross_entropy(outputs.logits, labels) * model.calls


def with_spans(rows):
    """Some answers end past the cut, and are then ignored."""
    inputs = padded(rows)
    starts = inputs.pop("labels")
    return {**inputs, "start_positions": starts, "end_positions": 9 * starts}


def encoder():
    return bert("Model")


KEPT = {
    "contrastive": (case(encoder, of_class, contrastive), "compared with each other"),
    "cosines": (
        case(encoder, of_class, lambda out, *_: functional.cosine_similarity(first(out)[:, None], first(out)[None], dim=-1).exp().mean()),
        "compared with each other",
    ),
    "einsum": (case(encoder, of_class, lambda out, *_: torch.einsum("id,jd->ij", first(out), first(out)).tanh().mean()), "compared"),
    "rolled": (case(encoder, of_class, lambda out, *_: (first(out) * first(out).roll(1, 0)).mean()), "mixed"),
    "centred": (case(encoder, of_class, lambda out, *_: (first(out) - first(out).mean(0)).square().mean()), "mixed"),
    "hardest": (case(encoder, of_class, lambda out, *_: first(out)[:, 0].topk(1).values.mean()), "no sum or mean"),
    "batch-norm": (case(with_batch_norm, of_class), "batch norm"),
    "dice": (case(classifier, of_class, dice), "count that cannot be known"),
    "root-mean-square": (case(encoder, of_class, lambda out, *_: first(out)[:, 0].square().mean().sqrt()), "no sum or mean"),
    "one-by-one": (case(classifier, of_class, one_by_one), "one by one"),
    "groups": (case(classifier, of_class, by_group), "different counts"),
    "branch": (case(classifier, of_class, with_rare_term), "branches on the values"),
    "numpy": (case(classifier, of_class, balanced), "out of torch"),
    "counter": (case(classifier, of_class, warming_up), "keeps count"),
    "answers": (case(lambda: bert("ForQuestionAnswering"), of_class, collate=with_spans), "different counts"),
    "two-counts": (case(llama, list, lambda out, labels, _: next_tokens(out, labels) + out.logits[:, 0].mean()), "different counts"),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT)
def test_the_batch_stays_where_its_samples_affect_each_other(name, tmp_path, capsys):
    changed, alone = both(*KEPT[name][0], batch(8, 1), batch(4, 2), tmp_path)
    assert_same(changed, alone)
    assert changed.passes == [4, *alone.passes]
    assert KEPT[name][1] in capsys.readouterr().err


class Adversarial(transformers.Trainer):
    def training_step(self, model, inputs, count):
        loss = super().training_step(model, dict(inputs), count)
        model.classifier.weight.grad.sign_()
        return loss


class ByStep(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss * self.state.global_step


@pytest.mark.parametrize(
    ("kind", "reason"), [(Adversarial, "training step is its own"), (ByStep, "depends on the step")]
)
def test_it_stays_where_one_pass_cannot_tell(kind, reason, tmp_path, capsys):
    changed, alone = both(classifier, of_class, {"kind": kind}, batch(8, 1), batch(4, 2), tmp_path)
    assert_same(changed, alone)
    assert max(changed.passes) == 8 and reason in capsys.readouterr().err


def test_a_contrastive_term_that_starts_later_gets_the_whole_batch_from_then_on(tmp_path, capsys):
    class Later(transformers.Trainer):
        compares = False

        def compute_loss(self, model, inputs, **_):
            outputs = model(**inputs)
            return outputs.loss + ((outputs.logits @ outputs.logits.T).exp().mean() if self.compares else 0)

        def log(self, *args, **kwargs):
            self.compares = len(self.state.log_history) >= 1
            super().log(*args, **kwargs)

    changed, alone = both(classifier, of_class, {"kind": Later}, batch(8, 1), batch(4, 2), tmp_path)
    assert_same(changed, alone)
    assert (
        changed.passes == [4] * 6 + alone.passes[2:] and "compared with each other" in capsys.readouterr().err
    )


def test_a_mean_of_tokens_is_not_merged(tmp_path, capsys):
    changed, alone = both(*SPLIT["tagger"], batch(2, 4), batch(8, 1), tmp_path)
    assert_same(changed, alone)
    assert max(changed.passes) == 2 and "each batch's own labels" in capsys.readouterr().err


def test_a_second_stage_with_settings_of_its_own_keeps_them(tmp_path, capsys):
    model, fitted_with = classifier(), {**batch(8, 1), "per_device_eval_batch_size": 8}

    def build():
        return trainer_of(model, rows(of_class), batch(2, 8), tmp_path, per_device_eval_batch_size=3)

    trainer = with_changes(build, fitted_with, {**batch(4, 2), "per_device_eval_batch_size": 4})
    changed, alone = trained(trainer), trained(build())
    assert_same(changed, alone)
    assert (changed.passes, trainer.args.per_device_eval_batch_size) == (alone.passes, 3)
    assert "its batch is 2×8, and the one that was fitted is 8×1" in capsys.readouterr().err


def test_it_goes_on_from_a_checkpoint_of_the_script_alone(tmp_path):
    model = classifier()

    def build():
        return trainer_of(model, rows(of_class), batch(8, 1), tmp_path, save_strategy="steps", save_steps=3)

    alone = trained(build())
    changed = trained(
        with_changes(build, batch(8, 1), batch(2, 4)), resume_from_checkpoint=tmp_path / "checkpoint-3"
    )
    assert_same(changed, alone)
    assert (sum(changed.passes), max(changed.passes)) == (sum(alone.passes[3:]), 2)


def test_another_effective_batch_is_that_of_one_large_batch(tmp_path):
    model = classifier()
    changed = with_changes(
        lambda: trainer_of(model, rows(of_class), batch(4, 1), tmp_path), batch(4, 1), batch(2, 8)
    )
    assert_same(trained(changed), trained(trainer_of(model, rows(of_class), batch(16, 1), tmp_path)))


def test_checkpointing_and_the_chunked_loss_change_nothing_either(tmp_path):
    new = {**batch(2, 4), "gradient_checkpointing": True}
    changed, alone = both(
        *SPLIT["language-model"], batch(8, 1), new, tmp_path, hooks={"chunked_loss": "chunked"}
    )
    assert_same(changed, alone)
    assert max(changed.passes) == 2


@pytest.mark.slow
@pytest.mark.parametrize("new", [(4, 4), (1, 16), (8, 2)])
def test_packing_is_the_same_training_at_any_micro_batch(new, tmp_path):
    changed, alone = both(
        llama, list, {}, batch(4, 4), batch(*new), tmp_path, hooks={"packing": 16}, packs=True
    )
    assert_same(changed, alone)
    assert sum(changed.passes) < 0.7 * sum(alone.passes)
    assert new[0] / 2 < max(changed.passes) <= new[0]


def test_a_step_that_is_padded_on_the_left_is_not_packed(tmp_path):
    def on_the_left(rows):
        return {name: values.flip(1) for name, values in padded(rows).items()}

    with pytest.warns(UserWarning, match="not packed"):
        changed, alone = both(
            llama,
            list,
            {"collate": on_the_left},
            batch(8, 1),
            batch(4, 2),
            tmp_path,
            hooks={"packing": 16},
            packs=True,
        )
    assert_same(changed, alone)


def test_new_adapters_are_refused_beside_an_optimizer_of_the_scripts_own(tmp_path):
    def build():
        model = llama()
        optimizers = torch.optim.SGD(model.parameters()), None
        return transformers.Trainer(model, transformers.TrainingArguments(tmp_path), optimizers=optimizers)

    with pytest.raises(BadInput, match="makes its own optimizer"):
        with_changes(build, {}, {}, peft={"peft_type": "LORA", "target_modules": "all-linear"})


def test_the_chunked_loss_leaves_the_logits_to_whatever_else_reads_them(tmp_path):
    model, data = llama(), rows(list)

    def build():
        """The second stage is of another kind, and has no output layer to chunk."""
        trainer = trainer_of(model, data, batch(8, 1), tmp_path, max_steps=1)
        trainer.model.register_forward_hook(lambda _, args, outputs: lengths.append(outputs.logits.shape[1]))
        trainer.train()
        trainer_of(classifier(), rows(of_class), batch(8, 1), tmp_path, max_steps=1).train()
        return trainer

    lengths = []
    trainer = with_changes(build, batch(8, 1), {}, hooks={"chunked_loss": "chunked"})
    trainer.evaluate(data[:1])
    predictions, length = trainer.predict(data[:1]).predictions, len(data[0]["input_ids"])
    trainer.model(**padded(data[:1]))
    assert (lengths, predictions.shape) == ([0, 0, length, length], (1, length, 30))
