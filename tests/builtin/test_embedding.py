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
        {"query": a, "pos": [f"the {a} " * 9, "the"], "neg": [f"the {c} dog", f"bad {c}"][: 2 - at // 2]}
        for at, (a, c) in enumerate(zip(tiny_models.ANIMALS, tiny_models.COLOURS, strict=True))
    ]
    model, data = (
        sentence_model(tmp_path / "model", pooling_mode_mean_tokens=True),
        write(tmp_path / "a.jsonl", rows),
    )
    job = settle(model, data=data, effective_batch=4, batch_size=1, seq_len=None)
    assert (job.plan.workload.task, job.plan.workload.negatives) == ("embedding", 2)
    assert "all but the first are left out" in job.notes
    worst = job.plan.run().trainable.worst_batch(2)
    assert [worst[name].shape for name in worst if "ids" in name] == [(2, 1, 16), (2, 1, 20), (2, 2, 16)]
    found = {}

    class Keep(TrainerCallback):
        def on_step_begin(self, *_, **__):
            texts = torch.cat(
                [
                    trainer._embed(trainer.model.train(), batch, at)
                    for at, batch in enumerate(trainer._batches)
                ]
            )
            negatives = texts[:, 2:][texts[:, 2:].any(dim=-1)]
            assert len(negatives) == 6
            scores = 20 * texts[:, 0] @ torch.cat([texts[:, 1], negatives]).T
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


def texts(**lengths):
    """With the two special tokens, each has this many."""
    return {name: "cat " * (length - 2) for name, length in lengths.items()}


@apart
def test_each_column_is_sized_for_its_own_longest_and_training_keeps_to_that(tmp_path, monkeypatch):
    from autofit.export.lengths import check_lengths
    from autofit.result import SearchResult
    from autofit.samples import profile

    model = tiny_models.save("embedding", tmp_path / "model")
    rows = [texts(anchor=9, positive=40, negative=100)] * 50 + [texts(anchor=20, positive=40, negative=89)]
    monkeypatch.setattr(profile, "_MOST_ROWS", 8)  # The one long anchor is in no large sample.
    job = settle(model, task="embedding", data=rows, seq_len=None)
    assert job.plan.workload.columns == ((1, 32), (1, 48), (1, 100))
    assert "Anchors are sized for 32 tokens, positives for 48, and one negative for 100" in job.notes
    assert settle(model, task="embedding", data=rows, seq_len=40).plan.workload.columns == ((1, 32), (2, 40))
    assert settle(model, task="embedding", data=rows, seq_len=125).plan.workload.columns[1] == (1, 64)

    trainable, longer = job.plan.run().trainable, [texts(anchor=90, positive=40)]
    samples = trainable.dataset(longer)
    assert trainable.collate([samples[0]], None)["input_ids"].shape == (1, 1, 32)
    assert "cut to the 32 tokens" in " ".join(samples.notes)
    result = SearchResult(budget=lab.CPU, workload=job.plan.workload, data=job.data, best=None, candidates=[])
    with pytest.raises(BadInput, match=r"texts of 32, 48, 100 tokens.* longest have 90, 40\."):
        check_lengths(result, trainable, longer, cut_share=samples.cut_share)
    with pytest.raises(BadInput, match="row 2: a sample has 2 negatives, and memory was fitted for 1"):
        trainable.dataset([{**rows[0], "negative": ["cat"] * count} for count in (1, 2)])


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
