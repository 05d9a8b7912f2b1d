"""A Trainer that is already built, and a loaded model. tests/test_promises.py searches the first."""

import random
import threading
from contextlib import ExitStack

import four_programs
import numpy as np
import peft
import pytest
import tiny_models
import torch
import transformers

import autofit
from autofit.inject import intercept
from autofit.inject.built import BuiltTrainer
from autofit.process.snapshot import InMemory, Parcel, Snapshot
from autofit.setup import CHECKPOINTING, Setup

pytestmark = pytest.mark.filterwarnings("ignore:This recipe may not fit here")
OWN = Setup(training={"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1})
WINNER = Setup(
    training={
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "gradient_checkpointing": True,
    },
    hooks={"chunked_loss": "chunked"},
)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    four_programs.save_model("model", 64)
    return four_programs.Program(16, on_card=False)


def with_winner(trainer):
    with ExitStack() as stack:
        intercept.install(intercept.Changes.of(WINNER, OWN), stack)
        return BuiltTrainer(trainer)()


def copy_of(given, folder, weights=True):
    parcel = Parcel(folder)
    given.pack(parcel, folder / "object")
    parcel.store(weights=False)
    if weights:
        parcel.store(weights=True)
    return Snapshot(folder / "object")("cpu", weights)


def random_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_a_subclass_keeps_what_its_constructor_did_and_trains_as_before_twice(program):
    class Tuned(transformers.Trainer):
        def __init__(self):
            config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
            torch.manual_seed(1)
            model = peft.get_peft_model(program.load_model(), config)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
            data = four_programs.collate, four_programs.rows(16)
            super().__init__(model, four_programs.arguments(False), *data, optimizers=(optimizer, None))
            self.model_accepts_loss_kwargs = False

    trainer, alone = Tuned(), Tuned()
    arguments, callbacks = trainer.args, len(trainer.callback_handler.callbacks)
    for _ in range(2):
        state = random_state()
        assert with_winner(trainer) is trainer and random_state() == state
        assert len(trainer.callback_handler.callbacks) == callbacks + 1
        changed, plain = four_programs.report(trainer), four_programs.report(alone)
        assert (max(changed["passes"]), max(plain["passes"])) == (2, 8)
        for name in ("learning_rate", "loss", "weights"):
            torch.testing.assert_close(changed[name], plain[name], rtol=1e-4, atol=1e-6)
    assert not arguments.gradient_checkpointing


def test_a_trainer_that_has_trained_is_copied_with_its_own_settings_and_stays_as_it_is(program, tmp_path):
    trainer, log = program.build(), (tmp_path / "log").open("w")
    trainer.log_file, trainer.lock, trainer.args.bf16 = log, threading.Lock(), True
    with log:
        with_winner(trainer).train()
        trainer.args.num_train_epochs = 7
        before = [dict(vars(one)) for one in (trainer, trainer.args, trainer.model, trainer.callback_handler)]
        copied = copy_of(BuiltTrainer(trainer), tmp_path)
    assert before == [vars(one) for one in (trainer, trainer.args, trainer.model, trainer.callback_handler)]
    with copied.log_file:
        assert copied.log_file.name != log.name
    assert copied.args.num_train_epochs == 7 and copied.optimizer is None
    assert not copied.args.gradient_checkpointing
    assert not any(vars(one).get(name) for one in copied.model.modules() for name in CHECKPOINTING)
    ids = torch.tensor([[3, 4]])
    assert torch.equal(
        copied.model(ids, labels=ids).logits, trainer.model.model(ids)[0] @ trainer.model.lm_head.weight.T
    )


def test_a_new_trainer_of_the_same_model_starts_without_the_earlier_winner(program):
    model = with_winner(program.build()).model
    again = transformers.Trainer(model, four_programs.arguments(False), train_dataset=four_programs.rows(16))
    assert model.lm_head._forward_pre_hooks and not BuiltTrainer(again)().model.lm_head._forward_pre_hooks


def test_weights_are_written_only_where_their_values_count(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(2**10, 2**9), torch.nn.Linear(2**9, 2**10))
    model[1].weight, ids = model[0].weight.requires_grad_(False), torch.arange(2**18)
    blank, rest = copy_of(InMemory([model, ids[5:]]), tmp_path, weights=False)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.1 * ids.nbytes
    assert torch.equal(rest, ids[5:]) and blank[0].weight is blank[1].weight
    whole = copy_of(InMemory(model), tmp_path)
    assert torch.equal(whole[0].weight, model[0].weight)
    assert [one.requires_grad for one in whole.parameters()] == [False, True]


@pytest.mark.slow
def test_a_loaded_model_is_sized_and_trained_as_it_is(tiny_gpt2, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_gpt2, num_labels=3)
    model.resize_token_embeddings(2**14, mean_resizing=False)
    embeddings = model.get_input_embeddings().weight.requires_grad_(False)
    values, options = (
        embeddings.clone(),
        {"device": "cpu", "predict": True, "seq_len": 8, "effective_batch": 2},
    )
    result = autofit.find(model, **options, precision="fp32", out=tmp_path / "export")
    assert (result.workload.task, result.parameters) == ("sequence-classification", model.num_parameters())
    assert {one.recipe["method"] for one in result.candidates} == {"full"}
    assert result.best.breakdown["optimizer"] < embeddings.nbytes < result.best.breakdown["weights"]
    with pytest.raises(autofit.BadInput, match="was in memory"):
        autofit.load(tmp_path / "export").best.load_model()
    data, head = [{"input_ids": [5, 2**14 - 1], "labels": 2}] * 4, model.score.weight.clone()
    trainer = autofit.load(tmp_path / "export", model).best.trainer(
        train_dataset=data, output_dir=str(tmp_path)
    )
    trainer.train()
    assert (
        trainer.model is model
        and torch.equal(embeddings, values)
        and not torch.equal(model.score.weight, head)
    )


@pytest.mark.slow
def test_new_adapters_stay_with_a_loaded_model_and_it_is_never_quantised(tiny_gpt2, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_gpt2)
    options = {"device": "cpu", "predict": True, "seq_len": 8, "effective_batch": 2, "precision": "fp32"}
    result = autofit.find(model, **options, method=["lora", "qlora"], loss="chunked")
    assert "these are loaded" in result.skipped["--method qlora"]
    first, second = result.best.load_model(), result.best.load_model()
    assert first is second and first.get_base_model() is model
    assert len(model.lm_head._forward_pre_hooks) == 1
    assert autofit.estimate(model, **options).recipe["method"] == "lora"


@pytest.mark.slow
def test_what_a_loaded_model_cannot_take_is_refused(tiny_gpt2, tmp_path):
    with pytest.raises(autofit.BadInput, match="this is a GPT2Model; load it with AutoModelForCausalLM"):
        autofit.estimate(transformers.AutoModel.from_pretrained(tiny_gpt2), gpu="t4")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_gpt2)
    (tmp_path / "data.csv").write_text(
        "text,label\n" + "".join(f"the cat,{name}\n" for name in tiny_models.COLOURS * 2)
    )
    with pytest.raises(autofit.BadInput, match="load it with num_labels=4"):
        autofit.estimate(model, data=tmp_path / "data.csv", gpu="t4")
    with pytest.raises(autofit.BadInput, match="taken as it is"):
        autofit.sweep(model, {"n_layer": [1, 2]}, gpu="t4")
    with pytest.raises(autofit.BadInput, match="no transformers model"):
        autofit.find(torch.nn.Linear(2, 2))
