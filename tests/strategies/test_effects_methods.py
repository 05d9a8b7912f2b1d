"""Which weights each method trains and stores, on real CPU runs of every task."""

import dataclasses
from pathlib import Path

import pytest
import strategy_lab as lab
import torch
from strategy_lab import apart

from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.job import make_job
from autofit.plugin import Context
from autofit.search.space import Space
from autofit.setup import OWN_TASK, Builder, Workload
from autofit.tasks import TASKS

METHODS = ("full", "lora", "qlora", "prompt", "head")
NO_PROMPT = ("masked-lm", "token-classification", "image-classification", "speech-seq2seq")


def changed_by_training(trainer):
    """The names of the weights that training changes."""
    before = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    return {
        name for name, weight in trainer.model.named_parameters() if not torch.equal(weight, before[name])
    }


def names(trainer):
    return {name for name, _ in trainer.model.named_parameters()}


@apart
def test_full_changes_every_weight():
    trainer = lab.plan(method="full").trainer()
    assert changed_by_training(trainer) == names(trainer)


@apart
def test_lora_changes_only_adapters_beside_every_linear_layer_but_the_head():
    trainer = lab.plan(method="lora").trainer(steps=2)  # B starts at zero, so A first moves in step two.
    changed = changed_by_training(trainer)
    assert changed == {name for name in names(trainer) if ".lora_" in name}
    assert len(changed) == 2 * 7 * lab.LLAMA["num_hidden_layers"]


@apart
def test_lora_targets_that_match_nothing_are_refused_with_the_names_that_would():
    plan = lab.plan(method="lora")
    plan = dataclasses.replace(plan, setup=plan.setup.merge(peft={"target_modules": ["query"]}))
    with pytest.raises(BadInput, match=r"names no linear layer; there are .*q_proj"):
        plan.run().model()


@apart
def test_qlora_stores_half_a_byte_for_each_weight_of_the_layers_and_the_dry_run_counts_that():
    plan = lab.plan(method="qlora")
    predicted = lab.forked(plan.figures).breakdown["weights"]
    model = plan.trained().model
    packed = [weight for weight in model.parameters() if weight.dtype == torch.uint8]
    assert sum(weight.nbytes for weight in packed) == 2 * (4 * 64 * 64 + 3 * 64 * 128) // 2
    assert model.get_input_embeddings().weight.dtype == model.get_output_embeddings().weight.dtype
    states = [state for weight in packed for state in (weight.quant_state, weight.quant_state.state2)]
    scales = [tensor for state in states for tensor in (state.absmax, state.code)]
    stored = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *scales))
    assert predicted == pytest.approx(stored, rel=0.01)


@apart
def test_prompt_tuning_changes_only_the_prompt():
    trainer = lab.plan(method="prompt").trainer()
    (name,) = changed_by_training(trainer)
    assert trainer.model.get_parameter(name).shape == (20, lab.LLAMA["hidden_size"])


@apart
def test_head_only_changes_the_output_layer_and_not_the_embeddings_that_it_was_tied_to():
    assert changed_by_training(lab.plan("causal-lm", method="head").trainer()) == {"lm_head.weight"}


def logits(model, inputs):
    inputs = {name: value for name, value in inputs.items() if name != "completion_mask"}
    if "input_ids" in inputs and inputs["input_ids"].dim() == 3:  # Several texts a sample.
        inputs = {name: value.flatten(0, 1) for name, value in inputs.items()}
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    return outputs.get("logits", outputs[0])


def why_not(method, task):
    if method == "prompt" and task in ("dpo", "image-text"):
        return "a prompt would shift"
    if method == "prompt" and task in (*NO_PROMPT, "embedding"):
        return "PEFT has no prompt tuning for this task"
    return "an embedding model has no output layer" if (method, task) == ("head", "embedding") else None


def trains_and_reloads(plan):
    import peft

    from autofit.models.loading import auto_class

    trainer = plan.trainer()
    changed = changed_by_training(trainer)
    assert changed and 0 < lab.losses(trainer)[0] < 100
    if TASKS[plan.workload.task].new_head:
        assert any("classifier" in name and "lora" not in name for name in changed)
    if not plan.workload.has_weights:
        return
    trainer.save_model()
    folder, inputs = trainer.args.output_dir, trainer.data_collator(trainer.train_dataset)
    if plan.setup.peft is None:
        saved = auto_class(plan.workload, plan.run().trainable.config).from_pretrained(folder)
    else:
        base = dataclasses.replace(plan, setup=plan.setup.replace(peft=None)).run().model()
        saved = peft.PeftModel.from_pretrained(base, folder)
    torch.testing.assert_close(logits(saved, inputs), logits(trainer.model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@apart
def test_every_method_trains_every_task_or_says_why_not(task):
    for method in METHODS:
        if reason := why_not(method, task):
            with pytest.raises(BadInput, match=f"cannot be used: {reason}"):
                lab.plan(task, method=method)
            continue
        plan = lab.plan(task, method=method, batch_size=2)  # An embedding loss needs a negative.
        for has_weights in (True, False):
            try:
                trains_and_reloads(
                    dataclasses.replace(plan, workload=plan.workload.replace(has_weights=has_weights))
                )
            except Exception as error:
                raise AssertionError(f"{method}, {has_weights=}") from error


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
@apart
def test_every_method_dry_runs_every_task_in_fp16(task):
    for method in METHODS:
        if not why_not(method, task):
            plan = lab.plan(task, lab.card("t4"), method=method, precision="fp16")
            assert "gradients" in plan.trace().kinds, method


@pytest.mark.parametrize("model", [lab.LLAMA, "masked-lm"], ids=["llama", "bert"])
@apart
def test_a_model_without_weights_starts_as_its_constructor_would_start_it(model):
    from autofit.models import loading

    plan = lab.plan(model)
    run = dataclasses.replace(plan, workload=plan.workload.replace(has_weights=False)).run()
    ours, theirs = run.model(), loading.from_config(run.trainable.workload, run.setup, run.trainable.config)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    spreads = [{name: weight.std() for name, weight in one.named_parameters()} for one in (ours, theirs)]
    torch.testing.assert_close(*spreads, rtol=0.3, atol=0)


@apart
def test_lora_adapts_a_model_of_the_users_own(tmp_path: Path):
    own = Builder(
        build=lambda: torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)),
        batch=lambda size, length: torch.randn(size, length, 8),
        loss_fn=lambda model, inputs: model(inputs).square().mean(),
    )
    job = make_job("own", {"method": "lora"})
    space = Space(Context(job, lab.CPU, ModelFacts(from_transformers=False)))
    workload = Workload(model="own", task=OWN_TASK, seq_len=4, builder=own)
    trainer = (
        lab.Plan(workload, space.setup(space.plain()), lab.CPU)
        .run()
        .trainer(train_dataset=torch.randn(4, 4, 8), output_dir=tmp_path, max_steps=2)
    )
    assert changed_by_training(trainer) == {name for name in names(trainer) if ".lora_" in name} != set()


@pytest.mark.slow
@apart
def test_lora_casts_its_input_only_outside_autocast():
    import torch

    def first_step(**pins):
        return lab.plan(method="lora", precision="bf16", **pins).first_step()

    def activations(**pins):
        return (
            lab.plan(budget=lab.card("a100"), seq_len=512, method="lora", precision="bf16", **pins)
            .figures()
            .allocated_bytes
        )

    torch.testing.assert_close(
        lab.forked(first_step), lab.forked(first_step, lora_cast="always"), rtol=0, atol=0
    )
    assert lab.forked(activations) < lab.forked(activations, lora_cast="always")
    model = lab.plan(method="lora", precision="bf16").run().model()
    assert model(torch.ones(1, 4, dtype=torch.long)).logits.isfinite().all()
