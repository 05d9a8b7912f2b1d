import json

import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart, settle

from autofit.errors import BadInput, Unsupported


def sentence_model(folder, kinds=("Transformer", "Pooling"), **pooling):
    tiny_models.save("embedding", folder)
    modules = [
        {"path": f"{at}_{kind}" * bool(at), "type": f"st.models.{kind}"} for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@apart
def test_the_cached_gradient_is_that_of_one_large_batch_under_dropout_too(tmp_path):
    import torch
    from transformers import TrainerCallback

    rows = [
        {"query": a, "pos": [f"the {a}", "the"], "neg": [f"the {c} dog"]}
        for a, c in zip(tiny_models.ANIMALS, tiny_models.COLOURS, strict=True)
    ]
    model, data = (
        sentence_model(tmp_path / "model", pooling_mode_mean_tokens=True),
        write(tmp_path / "a.jsonl", rows),
    )
    job = settle(model, data=data, effective_batch=4, batch_size=1)
    assert (job.plan.workload.task, job.plan.workload.negatives) == ("embedding", 1)
    assert "all but the first are left out" in job.notes
    assert job.plan.run().trainable.worst_batch(2)["input_ids"].shape == (2, 3, 16)
    found = {}

    class Keep(TrainerCallback):
        def on_step_begin(self, *_, **__):
            texts = torch.cat(
                [
                    trainer._embed(trainer.model.train(), batch, at)
                    for at, batch in enumerate(trainer._batches)
                ]
            )
            scores = 20 * texts[:, 0] @ torch.cat([texts[:, 1], texts[:, 2]]).T
            found["loss"] = torch.nn.functional.cross_entropy(scores, torch.arange(4))
            found["wanted"] = torch.autograd.grad(found["loss"], weights)

        def on_pre_optimizer_step(self, *_, **__):
            found["got"] = tuple(weight.grad.clone() for weight in weights)

    trainer = job.plan.run().trainer(
        train_dataset=data, callbacks=[Keep()], max_steps=1, max_grad_norm=0, output_dir=tmp_path / "out"
    )
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    assert trainer.train().training_loss == pytest.approx(found["loss"].item(), abs=1e-4)
    torch.testing.assert_close(found["got"], found["wanted"], rtol=1e-3, atol=1e-5)
    assert (tmp_path / "out/checkpoint-1/1_Pooling/config.json").is_file()


@apart
def test_pooling_follows_the_models_files(tmp_path):
    import torch
    from safetensors.torch import save_file

    from autofit.models.pooling import Pooling

    def pooling(folder):
        program = settle(folder, task="embedding").plan.run().trainable
        return Pooling(program.workload, program.config)

    hidden, mask = torch.tensor([[[1.0, 0], [0, 3], [9, 9]]]), torch.tensor([[1, 1, 0]])
    for name, settings, wanted in (
        ("a", {"pooling_mode_cls_token": True}, [1, 0]),
        ("b", {"pooling_mode_mean_tokens": True}, [1, 3]),
        ("c", {"pooling_mode": "lasttoken"}, [0, 1]),
        ("d", {"pooling_mode": ["cls", "max"]}, [1, 0, 1, 3]),
        ("e", {"pooling_mode": "weightedmean"}, [1, 6]),
    ):
        wanted = torch.nn.functional.normalize(torch.tensor([wanted], dtype=torch.float32))
        torch.testing.assert_close(pooling(sentence_model(tmp_path / name, **settings))(hidden, mask), wanted)
    dense = sentence_model(tmp_path / "f", ("Transformer", "Pooling", "Dense"), pooling_mode="cls")
    (dense / "2_Dense").mkdir()
    (dense / "2_Dense/config.json").write_text('{"activation_function": "torch.nn.modules.linear.Identity"}')
    save_file({"linear.weight": torch.tensor([[0.0, 1], [1, 0]])}, dense / "2_Dense/model.safetensors")
    swapping = pooling(dense)
    swapping.load_dense("cpu")
    assert swapping(hidden, mask).tolist() == [[0, 1]]
    decoder = tiny_models.save("dpo", tmp_path / "decoder")
    pooling(decoder).save(decoder)
    assert settle(decoder).plan.workload.task == "embedding" and pooling(decoder).modes == ["lasttoken"]
    with pytest.raises(Unsupported, match="Router module"):
        settle(sentence_model(tmp_path / "g", ("Transformer", "Pooling", "Router")))


@apart
def test_labelled_pairs_are_not_taken_for_matches(tmp_path):
    model = tiny_models.save("embedding", tmp_path / "model")
    data = write(tmp_path / "a.jsonl", [{"sentence1": "the cat", "sentence2": "the dog", "label": 0}])
    with pytest.raises(BadInput, match="every pair is taken as a match"):
        settle(model, task="embedding", data=data)
    assert settle(model, task="embedding", data=data, text_column="sentence1,sentence2").data.samples == 1


@pytest.mark.slow
@apart
def test_accumulation_saves_memory_and_costs_a_forward_pass(tmp_path):
    model = tiny_models.save("embedding", tmp_path, hidden_size=256, intermediate_size=1024)

    def figures(batch_size, effective_batch):
        options = {"batch_size": batch_size, "effective_batch": effective_batch, "seq_len": 128}
        return lab.forked(settle(model, lab.card("t4"), task="embedding", **options).plan.figures)

    small, split, large = figures(32, 32), figures(32, 256), figures(256, 256)
    assert small.allocated_bytes < split.allocated_bytes < large.allocated_bytes / 4
    assert 0.65 < split.samples_per_s / small.samples_per_s < 0.85
