"""Training from an export starts from the model's weights, keeps the data whole, and loses no earlier run."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file

import autofit
from autofit.export.folder import read_export
from autofit.export.writing import lock_file
from autofit.samples.reading import Reading

LORA = {"peft_type": "LORA", "r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
IDS = torch.tensor([[5, 12, 6]])
RELEASES = Path(__file__).parent / "releases"
load = transformers.AutoModelForCausalLM.from_pretrained


def tree(folder="trained"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(name, change):
    values = json.loads(Path("out", name).read_text())
    change(values)
    Path("out", name).write_text(json.dumps(values))


def winner(model, data=None, **workload):
    """Full fine-tuning for samples of up to 15 tokens, which is all that the search's data had."""
    result = read_export(RELEASES / "first")
    workload = result.workload.replace(model=str(model), **workload)
    return autofit.Result(
        result.replace(workload=workload, data=None if data is None else result.data.replace(**data))
    ).best


def test_weights_are_looked_for_when_training_starts(tiny_gpt2, tmp_path):
    bare = Path(shutil.copytree(tiny_gpt2, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")))
    best = winner(bare, has_weights=False)
    for start in (best.load_model, best.trainer):
        with pytest.raises(autofit.BadInput, match="has no weights"):
            start()
    assert best.training_arguments(output_dir=tmp_path).per_device_train_batch_size == 8
    saved = load(tiny_gpt2).state_dict()
    export = autofit.Result(best._result).export(tmp_path / "out")
    torch.testing.assert_close(autofit.load(export, tiny_gpt2).best.load_model().state_dict(), saved)
    shutil.copy(tiny_gpt2 / "model.safetensors", bare)
    torch.testing.assert_close(best.load_model().state_dict(), saved)


def test_a_missing_model_and_the_weights_of_another_are_refused(tiny_gpt2, tmp_path):
    with pytest.raises(autofit.BadInput, match="there is no model at"):
        winner(tmp_path / "gone").load_model()
    mixed = tiny_models.save("dpo", tmp_path / "mixed")
    shutil.copy(tiny_gpt2 / "config.json", mixed)
    with pytest.raises(autofit.BadInput, match="of 28 tensors would be random"):
        winner(mixed).load_model()


def test_a_finished_run_is_replaced_only_on_request_and_then_wholly(train):
    assert train("--max-steps", 4, "--merge", peft=LORA)[0] == 0
    Path("trained/notes.txt").write_text("mine")
    before = tree()
    shutil.rmtree("out")
    for flags, words in (([], "--overwrite"), (["--resume"], "another method")):
        status, output = train("--max-steps", 2, *flags)
        assert (status, tree()) == (2, before) and words in output
    assert train("--max-steps", 2, "--overwrite")[0] == 0
    left = {path.name for path in Path("trained").iterdir()}
    assert left & {"notes.txt", "checkpoint-2", "checkpoint-4", "merged", "adapter_config.json"} == {
        "notes.txt",
        "checkpoint-2",
    }
    torch.testing.assert_close(
        load("trained").lm_head.weight, load_file("trained/model.safetensors")["transformer.wte.weight"]
    )


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_model_that_no_run_made_is_not_replaced(train, tiny_gpt2, flags):
    before = tree(shutil.copytree(tiny_gpt2, "trained"))
    assert (train("--max-steps", 1, *flags)[0], tree()) == (2, before)


def test_the_model_that_a_run_starts_from_is_never_deleted(train):
    status, output = train("--max-steps", 1, "--output-dir", "model", "--overwrite")
    assert status == 2 and "starts from" in output
    load("model")


def test_resuming_takes_the_same_data_and_settings(train):
    train("--max-steps", 2, "--merge", peft=LORA)
    before = tree()
    Path("other.jsonl").write_text(Path("causal-lm.jsonl").read_text().replace("cat", "dog"))
    for flags, data, words in (
        ([], "other.jsonl", "other data"),
        (["--eval-split", 10], None, "other data"),
        (["--lr", 0.5], None, "another learning rate"),
    ):
        status, output = train("--max-steps", 4, "--resume", *flags, data=data)
        assert (status, tree()) == (2, before) and words in output
    assert (train("--max-steps", 2, "--resume")[0], tree()) == (0, before)
    edit(
        "training_args.json",
        lambda values: values.update(per_device_train_batch_size=2, gradient_accumulation_steps=2),
    )
    assert "from step 2" in train("--max-steps", 4, "--resume")[1]
    assert not Path("trained/merged").exists()  # It was the model of step 2.


def test_a_checkpoint_with_no_record_resumes_but_not_with_another_method(train):
    train("--max-steps", 2, peft=LORA)
    Path("trained/.autofit-run.json").unlink()
    shutil.move("out", "lora")
    assert "another method" in train("--max-steps", 3, "--resume")[1]
    shutil.rmtree("out")
    shutil.move("lora", "out")
    assert train("--max-steps", 3, "--resume")[0] == 0


def test_two_runs_do_not_share_a_folder(train):
    from filelock import FileLock

    with FileLock(lock_file(Path("trained"), "training")):
        status, output = train("--max-steps", 1)
    assert status == 2 and "another run is training" in output


def test_a_trainer_may_go_on_in_its_own_folder_and_another_may_not(tiny_gpt2, tmp_path):
    keywords = {"train_dataset": ["the cat"] * 8, "output_dir": tmp_path, "max_steps": 1}
    trainer = winner(tiny_gpt2).trainer(**keywords)
    assert trainer.train().global_step == trainer.train().global_step == 1
    with pytest.raises(autofit.BadInput, match="overwrite=True"):
        winner(tiny_gpt2).trainer(**keywords).train()
    assert winner(tiny_gpt2).trainer(**keywords, overwrite=True).train().global_step == 1


def dialogues(*lengths):
    return [{"prompt": "the", "completion": " ".join(["cat"] * length)} for length in lengths]


@pytest.mark.parametrize(
    ("rows", "searched", "default_lengths", "is_refused"),
    [
        (dialogues(90) * 8, {}, False, True),
        ([{"input_ids": [5] * 90}] * 8, {}, False, True),
        (dialogues(90, 4) * 8, None, True, True),
        (dialogues(90) * 8, None, False, False),
        (dialogues(90) * 8, {"cut": 64, "longest": 100}, False, False),
        (dialogues(120, *[4] * 30), {}, False, False),
    ],
    ids=["longer", "encoded", "default-length", "chosen-length", "cut-as-much", "one-outlier"],
)
def test_data_that_would_lose_far_more_than_the_searchs_is_refused(
    tiny_gpt2, tmp_path, rows, searched, default_lengths, is_refused
):
    best = winner(tiny_gpt2, searched, default_lengths=default_lengths)
    if is_refused:
        with pytest.raises(autofit.BadInput, match=r"cut away \d+%.*Search again with --data"):
            best.trainer(train_dataset=rows, output_dir=tmp_path)
    else:
        assert len(best.trainer(train_dataset=rows, output_dir=tmp_path).train_dataset) == len(rows)


def test_so_is_data_that_a_users_own_collator_makes_too_long(tiny_gpt2, tmp_path):
    def collate(lengths):
        return dict.fromkeys(
            ("input_ids", "labels"), torch.ones(len(lengths), max(lengths), dtype=torch.long)
        )

    best = winner(tiny_gpt2, None, default_lengths=True)
    assert (
        best.trainer(train_dataset=[4] * 8, data_collator=collate, output_dir=tmp_path).train_dataset
        == [4] * 8
    )
    with pytest.raises(autofit.BadInput, match="the data's longest has 120 tokens"):
        best.trainer(train_dataset=[90, 120] * 4, data_collator=collate, output_dir=tmp_path)


def test_a_merge_that_would_not_fit_is_refused_first_and_can_be_done_afterwards(train):
    status, output = train("--max-steps", 2, "--merge", peft=LORA, ram_bytes=2**20)
    assert status == 2 and "the budget is 1 MB" in output and not tree()
    assert train("--max-steps", 2)[0] == 0
    shutil.rmtree("trained/checkpoint-2")
    assert "already done" in train("--max-steps", 2, "--resume", "--merge")[1]
    torch.testing.assert_close(load("trained/merged")(IDS).logits, load("trained")(IDS).logits)


def test_a_merge_is_checked_against_the_machine(train, monkeypatch):
    monkeypatch.setattr("autofit.export.merging.free_ram_bytes", lambda: 1000)
    status, output = train("--max-steps", 2, "--merge", peft=LORA)
    assert status == 2 and "is free" in output and not tree()


def test_a_merge_that_fails_loses_nothing(train, monkeypatch):
    save = transformers.PreTrainedModel.save_pretrained

    def half(model, folder, **keywords):
        if "merged" not in folder.name:
            return save(model, folder, **keywords)
        folder.mkdir()
        (folder / "model.safetensors").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", half)
        status, output = train("--max-steps", 2, "--merge", peft=LORA)
    assert status == 3 and "--resume --merge" in output and not list(Path("trained").glob("*merged*"))
    before = tree()
    assert train("--max-steps", 2, "--resume", "--merge")[0] == 0
    assert before.items() <= tree().items()
    torch.testing.assert_close(load("trained/merged")(IDS).logits, load("trained")(IDS).logits)
    assert not torch.allclose(load("model")(IDS).logits, load("trained")(IDS).logits, atol=1e-3)


def test_a_validation_split_is_evaluated_on_unless_a_split_is_asked_for(train):
    rows = tiny_models.write_data("causal-lm", "data").rename("data/train.jsonl").read_text().splitlines()
    Path("data/validation.jsonl").write_text("\n".join(rows[:1] * 7))
    output = train("--max-steps", 1, data="data")[1]
    assert "Evaluation: 7 samples" in output and "eval_loss" in output
    assert (
        "Evaluation: 5 held-out" in train("--max-steps", 1, "--eval-split", 5, "--overwrite", data="data")[1]
    )


def test_the_language_is_the_flags(train, monkeypatch):
    languages = []
    monkeypatch.setattr(
        "autofit.api.results.Best.launch", lambda best: languages.append(best._workload.language) or exit(0)
    )
    train("--language", "de")
    assert languages == ["de"] and autofit.load("out").workload.language is None


def test_data_that_fits_the_lengths_is_read_once(tiny_gpt2, tmp_path, monkeypatch):
    passes, samples = [], Reading.samples
    monkeypatch.setattr(Reading, "samples", lambda reading: passes.append(reading) or samples(reading))
    winner(tiny_gpt2, {}).trainer(train_dataset=dialogues(4) * 8, output_dir=tmp_path)
    assert len(passes) == 1
