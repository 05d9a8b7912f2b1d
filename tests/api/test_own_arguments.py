"""`args=` and a script's `--config`: the training stays the user's, in their own Trainer too."""

import json

import pytest
import tiny_models
import torch
import transformers
from own_training import NO_DROPOUT, assert_same, batch, fitted, padded, rows, trained, with_loss
from torch.nn import functional

import autofit
from autofit.setup import OWN_TASK, Builder, Setup, Workload

CLASSIFY = "sequence-classification"
PINS = {"zero": 0, "attention": "sdpa", "checkpointing": "off", "predict": True}
DESCENT = {
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "num_train_epochs": 2,
    "warmup_steps": 2,
}
QUIET = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
LABELS = {
    CLASSIFY: lambda ids: ids[0] % 2,
    "token-classification": lambda ids: [token % 2 for token in ids],
    "causal-lm": lambda ids: ids,
}
WEIGHTED = with_loss(
    lambda outputs, labels, _: functional.cross_entropy(
        outputs.logits, labels, outputs.logits.new_tensor([1, 5])
    )
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    saved = {
        task: tiny_models.save(task, folder / task, **NO_DROPOUT) for task in LABELS if task != "causal-lm"
    }
    return saved | {"causal-lm": tiny_models.save("dpo", folder / "llama")}


def stock(models, task, arguments, kind=transformers.Trainer, model=None):
    auto = getattr(transformers, tiny_models.get_task(task).auto_class)
    return trained(kind(model or auto.from_pretrained(models[task]), arguments, padded, rows(LABELS[task])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "own", "new", "settings", "kind"),
    [
        (CLASSIFY, (8, 1), (2, 4), {}, transformers.Trainer),
        (CLASSIFY, (4, 2), (2, 4), {}, transformers.Trainer),
        (CLASSIFY, (2, 4), (4, 2), {}, transformers.Trainer),
        (CLASSIFY, (8, 1), (2, 4), {"dataloader_drop_last": True}, WEIGHTED),
        ("token-classification", (6, 2), (4, 3), {}, transformers.Trainer),
        ("causal-lm", (8, 1), (2, 4), {}, transformers.Trainer),
    ],
)
def test_another_micro_batch_gives_the_gradients_of_their_own(
    models, tmp_path, task, own, new, settings, kind
):
    common = {**DESCENT, **QUIET, **settings, "output_dir": str(tmp_path)}
    workload = Workload(model=str(models[task]), task=task, seq_len=16)
    result = fitted(workload, Setup(model={"dtype": "float32"}, training=common | batch(*new)), batch(*own))
    best = type(result)(
        result._result.replace(own_setup=Setup(training=batch(*own), counts_labels=task == "causal-lm"))
    ).best
    alone = stock(models, task, transformers.TrainingArguments(**common, **batch(*own)), kind)
    changed = stock(models, task, best.training_arguments(), kind, best.load_model())
    assert max(changed.passes) == new[0]
    runs = [changed, stock(models, task, best.training_arguments(), kind)]
    if kind is transformers.Trainer:
        runs.append(trained(best.trainer(train_dataset=rows(LABELS[task]))))
    for run in runs:
        run.epoch = alone.epoch  # Within an epoch Trainer counts it by the micro-batches.
        assert_same(run, alone)


@pytest.mark.slow
def test_a_model_of_their_own_takes_the_steps_of_their_own_accumulation(tmp_path):
    def weights(new):
        builder = Builder(
            lambda: torch.nn.Linear(3, 1), torch.ones, lambda model, rows: model(rows).square().mean()
        )
        workload = Workload(model="build", task=OWN_TASK, seq_len=1, builder=builder)
        best = fitted(workload, Setup(training={**DESCENT, **QUIET, **new}), batch(4, 2)).best
        trainer = best.trainer(
            train_dataset=list(torch.arange(39.0).view(13, 3) / 39), output_dir=str(tmp_path)
        )
        trainer.train()
        return list(trainer.model.parameters())

    torch.testing.assert_close(weights(batch(2, 4)), weights(batch(4, 2)))


@pytest.mark.slow
def test_their_method_batch_and_metrics_stay(models, tmp_path):
    metrics = {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "accuracy"}
    mine = transformers.TrainingArguments(
        str(tmp_path), **batch(4, 2), use_cpu=True, learning_rate=2e-5, num_train_epochs=1, seed=7, **metrics
    )
    data = [row | {"input_ids": [*row["input_ids"], *[0] * 20][:20]} for row in rows(LABELS[CLASSIFY])]
    data = [row | {"attention_mask": [int(token > 0) for token in row["input_ids"]]} for row in data]
    result = autofit.find(models[CLASSIFY], args=mine, data=data, **PINS)
    best, ours = result.best, result.best.training_arguments().to_dict()
    changed = {
        name for name, value in mine.to_dict().items() if ours[name] != value and "checkpoint" not in name
    }
    assert (best.recipe["method"], changed) == ("full", {"per_device_eval_batch_size"})
    assert (result.workload.seq_len, result.setup.kept_predictions) == (20, len(data))
    assert not result.own_setup.counts_labels

    def accuracy(found):
        return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}

    own = transformers.Trainer(
        best.load_model(), best.training_arguments(), padded, data, data, compute_metrics=accuracy
    )
    for trainer in (own, best.trainer(train_dataset=data, eval_dataset=data, compute_metrics=accuracy)):
        assert "eval_accuracy" in trainer.evaluate()
        assert trainer.predict(data).predictions.shape == (len(data), 2)
    with pytest.raises(autofit.BadInput, match="accuracy, and nothing computes it"):
        best.trainer(train_dataset=data, eval_dataset=data).train()


def test_a_language_models_predictions_are_counted_or_there_is_no_verdict(models, tmp_path):
    def estimate(settings, **options):
        (file := tmp_path / "theirs.json").write_text(
            json.dumps({"eval_strategy": "epoch", "block_size": 128} | settings)
        )
        return autofit.estimate(models["causal-lm"], config=file, gpu="t4", **options)

    metric, data = {"metric_for_best_model": "bleu"}, [{"input_ids": [5, 6, 7]}] * 4000
    unbounded = estimate(metric)
    assert unbounded.outcome == "unsupported" and "batch_eval_metrics" in unbounded.reason
    plain, counted = estimate({}, data=data), estimate(metric, data=data)
    pile = 2 * len(data) * 128 * (64 * 4 + 8)
    assert counted.phases["evaluation"].allocated_bytes - plain.phases[
        "evaluation"
    ].allocated_bytes == pytest.approx(pile, rel=0.01)
    tight = estimate(metric, data=data, vram=f"{(plain.vram_bytes + pile // 2) >> 20}MiB")
    assert tight.outcome == "unsupported" and "4,000 samples do not fit" in tight.reason


def test_predictions_beyond_the_fit_are_refused_before_training(models, tmp_path):
    workload = Workload(model=str(models["causal-lm"]), task="causal-lm", seq_len=16)
    result = fitted(workload, Setup(model={"dtype": "float32"}, training=QUIET), batch(1, 1))
    best = type(result)(result._result.replace(budget=result.budget.replace(ram_bytes=2**17))).best
    keywords = {
        "eval_dataset": rows(LABELS["causal-lm"]),
        "compute_metrics": len,
        "output_dir": str(tmp_path),
    }
    with pytest.raises(autofit.BadInput, match="predictions for 29 samples take"):
        best.trainer(**keywords)
    best.trainer(**keywords, preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1))


@pytest.mark.slow
def test_a_scripts_file_changes_its_batch_only_for_memory_and_says_what_to_do(models, tmp_path):
    settings = {
        **batch(1024, 1),
        "max_seq_length": 128,
        "lr_scheduler_type": "cosine",
        "seed": 7,
        "output_dir": "mine",
    }
    (file := tmp_path / "theirs.json").write_text(json.dumps(settings))
    result = autofit.find(models[CLASSIFY], config=file, gpu="t4", vram="800MB", out=tmp_path / "out", **PINS)
    assert result.best.recipe["method"] == "full" and result.best.recipe["batch_size"] < 1024
    assert "`model.accepts_loss_kwargs = False`" in " ".join(result.notes)
    stored = autofit.load(tmp_path / "out").setup.training
    assert [stored[name] for name in ("lr_scheduler_type", "seed", "output_dir", "warmup_steps")] == [
        "cosine",
        7,
        "mine",
        0,
    ]
