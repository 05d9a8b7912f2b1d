"""Recipes of one effective batch make the same update, however it is split over micro-batches and ranks."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart

from autofit.tasks import TASKS

pytestmark = pytest.mark.slow

BATCH = 8


def first_update(task, folder, batch_size, ranks=1, rank=0):
    """The loss, the evaluation loss and the gradients, on samples of unequal length and without dropout."""
    import numpy as np
    import torch
    from transformers import TrainerCallback

    from autofit.process import launch

    if ranks > 1:
        os.environ.update(launch.rank_environment(rank, ranks, 1, folder))
    budget = lab.CPU.replace(gpus=ranks)
    run = lab.plan(task, budget, seq_len=32, effective_batch=BATCH, batch_size=batch_size).run()
    np.random.seed(0)  # Masking is random.
    rows = list(run.trainable.dataset(folder / f"{task}.jsonl", most=BATCH))
    gradients = {}

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            named = model.named_parameters()
            gradients.update({name: weight.grad.clone() for name, weight in named if weight.requires_grad})

    trainer = run.trainer(
        collated=True,
        train_dataset=rows,
        eval_dataset=rows[:2] * 4,
        data_collator=partial(run.trainable.collate, collator=None),
        callbacks=[Keep()],
        **{"max_steps": 1, "max_grad_norm": 0, "learning_rate": 0, "per_device_eval_batch_size": 2},
        **{"output_dir": folder, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True},
    )
    for module in trainer.model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or isinstance(module, torch.nn.Dropout)):
                setattr(module, name, 0.0)
    trainer.train()
    return lab.losses(trainer)[0], trainer.evaluate()["eval_loss"], gradients


@pytest.mark.parametrize("task", TASKS)
@apart
def test_every_split_of_a_batch_gives_the_same_update(task, tmp_path):
    import torch

    tiny_models.write_data(task, tmp_path)
    lab.describe(task, 32)
    whole = first_update(task, tmp_path, BATCH)
    assert sum(gradient.abs().sum() for gradient in whole[2].values()) > 0
    splits = [first_update(task, tmp_path, size) for size in (4, 1)]
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    with ThreadPoolExecutor(2) as pool:
        splits += pool.map(partial(lab.forked, first_update, task, tmp_path, 2, 2), range(2))
    for split in splits:
        torch.testing.assert_close(split, whole, rtol=1e-3, atol=2e-5)
