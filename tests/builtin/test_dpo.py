import json
import math

import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart, settle

from autofit.errors import BadInput

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} : {{ turn.content }} [EOS] {% endfor %}"
    "{{ 'assistant : ' if add_generation_prompt }}"
)
ASKED = [{"role": "user", "content": "the cat"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("is good", "is bad dog"))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat_model(folder):
    model = tiny_models.save("dpo", folder / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    return model


@apart
def test_the_usual_layouts_give_the_same_pair(tmp_path):
    model = chat_model(tmp_path)
    sharegpt = [{"from": "human", "value": "the cat"}]
    for row in (
        {"prompt": "the cat", "chosen": "is good", "rejected": "is bad dog"},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"prompt": "the cat", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"conversations": sharegpt, "chosen": {"from": "gpt", "value": "is good"}, "rejected": BAD[0]},
        {"question": "the cat", "chosen": "is good", "rejected": "is bad dog"},
    ):
        data = write(tmp_path / "pairs.jsonl", [row, row | {"rejected": row["chosen"]}, row | {"chosen": ""}])
        job = settle(model, data=data, seq_len=None)
        assert (job.plan.workload.task, job.plan.workload.seq_len, job.data.samples) == ("dpo", 11, 1), row
        assert "are the same" in job.notes and "lack one of the two" in job.notes
        program = job.plan.run().trainable
        batch = program.collate(list(program.dataset(data)), None)
        scored = [
            ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)
        ]
        assert list(map(program.processor.decode, scored)) == ["good [EOS]", "bad dog [EOS]"]
    with pytest.raises(BadInput, match="no columns named chosen and rejected"):
        settle(model, task="dpo", data=write(tmp_path / "text.jsonl", [{"text": "the cat"}]))


@pytest.mark.slow
@apart
def test_it_trains_as_trl_alone_does(tmp_path):
    import trl
    from datasets import Dataset

    model = chat_model(tmp_path)
    rows = [
        {"prompt": [{"role": "user", "content": name}], "chosen": GOOD, "rejected": BAD}
        for name in tiny_models.ANIMALS
    ]
    data = write(tmp_path / "pairs.jsonl", rows)
    shared = {"max_steps": 4, "learning_rate": 0.003, "logging_steps": 1, "save_strategy": "no"}
    shared |= {"output_dir": str(tmp_path), "disable_tqdm": True}
    ours = (
        settle(model, data=data, effective_batch=4, batch_size=2)
        .plan.run()
        .trainer(train_dataset=data, **shared)
    )
    ours.train()
    settings = trl.DPOConfig(per_device_train_batch_size=4, use_cpu=True, bf16=False, **shared)
    theirs = trl.DPOTrainer(str(model), args=settings, train_dataset=Dataset.from_list(rows))
    theirs.train()
    assert isinstance(ours, trl.DPOTrainer)
    assert lab.losses(ours)[0] == pytest.approx(math.log(2), abs=1e-3) and lab.losses(ours)[-1] < 0.66
    assert lab.losses(ours) == pytest.approx(lab.losses(theirs), abs=1e-3)


@pytest.mark.slow
@apart
def test_checkpointing_stays_as_the_recipe_has_it():
    layers = lab.plan("dpo", checkpointing="partial").trained(steps=2).model.model.layers
    assert sorted(layer.gradient_checkpointing for layer in layers) == [False, True]


@pytest.mark.slow
@apart
def test_only_full_fine_tuning_holds_a_reference_model(tmp_path):
    model = tiny_models.save("dpo", tmp_path, hidden_size=256, intermediate_size=1024)

    def weights(task, method):
        plan = settle(model, lab.card("a100-80gb"), task=task, method=method).plan
        return lab.forked(lambda: plan.figures().breakdown["weights"])

    assert weights("dpo", "full") == pytest.approx(2 * weights("causal-lm", "full"), rel=0.01)
    assert weights("dpo", "lora") == pytest.approx(weights("causal-lm", "lora"), rel=0.01)
