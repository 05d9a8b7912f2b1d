"""Which phase a Trainer's work is counted in."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from autofit.inject.phases import Phases


class Model(torch.nn.Linear):
    def forward(self, values, labels):
        self.seen.append(self.phases[-1] if not self.training else "training")
        return {"loss": (super().forward(values) - labels).square().mean()}


@pytest.mark.parametrize("when", ["steps", "epoch"])
def test_evaluation_is_its_own_phase_until_saving_starts(when, tmp_path):
    model, rows = Model(1, 1), [{"values": torch.ones(1), "labels": torch.ones(1)}] * 2
    model.seen, model.phases = [], ["load"]
    every = {"eval_strategy": when, "save_strategy": when, "eval_steps": 1, "save_steps": 1}
    arguments = TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, report_to="none", **every)

    class Evaluating(Trainer):
        def evaluate(self, *args, **kwargs):
            metrics = super().evaluate(*args, **kwargs)
            model.seen.append(model.phases[-1])  # Until here, the predictions were held.
            return metrics

    trainer = Evaluating(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.add_callback(Phases(trainer, lambda phase, *_: model.phases.append(phase)))
    trainer.train()
    assert (model.seen, model.phases[-1]) == (["training", "evaluation", "evaluation"], "save")
