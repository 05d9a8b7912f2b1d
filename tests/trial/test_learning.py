"""A user's Trainer is said to diverge only where its real run would."""

import pytest
import torch
import transformers

from autofit.inject.observe.driver import UNDISTURBED, Driver
from autofit.inject.observe.observer import Observer
from autofit.inject.phases import Phases
from autofit.inject.plan import Plan
from autofit.ranks import Ranks


class Ended(Exception):
    pass


class InThisProcess(Plan):
    def end(self, finished=None):
        raise Ended(finished and finished.reason)


class Model(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss, self.table = loss, torch.nn.Parameter(torch.ones(2**15, 2))

    def forward(self, x):
        return {"loss": self.loss(self.table)}


class Idle(torch.optim.SGD):
    def step(self, closure=None):
        pass


@pytest.mark.parametrize(
    ("loss", "settings", "reason"),
    [
        pytest.param(torch.sum, {"warmup_steps": 10**9}, None, id="a slow warm-up"),
        pytest.param(lambda table: table.sum() * 0, {}, None, id="equal rewards"),
        pytest.param(lambda table: table[:0].mean(), {}, None, id="a batch with no labels"),
        pytest.param(lambda table: table[-1].sum(), {}, None, id="only new tokens train"),
        pytest.param(lambda table: table.sum() * torch.nan, {}, "the loss is nan at step 1", id="nan"),
        pytest.param(torch.sum, {"optimizer": Idle}, "no trainable weight changed", id="no update"),
    ],
)
def test_only_a_run_that_cannot_learn_is_accused(loss, settings, reason, tmp_path):
    unlimited = {"limit_bytes": None, "context_bytes": None, "used_bytes": {}}
    plan = InThisProcess(
        mode="time",
        folder=tmp_path,
        output=tmp_path,
        device="cpu",
        split=Ranks(),
        ranks=(0,),
        records=False,
        **unlimited,
    )
    model, observer = Model(loss), Observer(plan)
    warmup_steps, optimizer = settings.get("warmup_steps", 0), settings.get("optimizer", torch.optim.SGD)
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=True, learning_rate=0.1, warmup_steps=warmup_steps, **UNDISTURBED
    )
    driver = Driver(observer, 1, saves=False)
    driver.has_own_batches = False
    driver.trainer = trainer = transformers.Trainer(
        model, arguments, train_dataset=[{"x": 1}] * 8, optimizers=(optimizer(model.parameters(), 0.1), None)
    )
    trainer.add_callback(driver)
    trainer.add_callback(Phases(trainer, observer.mark))
    with pytest.raises(Ended) as ended:
        driver.train(trainer.train)
    assert ended.value.args == (reason,)
