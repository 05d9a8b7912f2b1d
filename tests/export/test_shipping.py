"""What train.py leaves loads in plain transformers, with its scores and its card."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file

from autofit.export.card import public_name
from autofit.export.weights import rounded, stored_dtype
from autofit.setup import Workload

LORA = {"peft_type": "LORA", "r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
HEAD = {"task_type": "SEQ_CLS", "modules_to_save": ["classifier"], "exclude_modules": ["classifier"]}
CLASSES = {"cat": "low", "dog": "mid", "bird": "high"}
load = transformers.AutoModelForCausalLM.from_pretrained


def read(path):
    return json.loads(Path(path).read_text())


def classify(train, *flags, **keywords):
    Path("a.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in CLASSES.items()) * 4)
    flags = ("--eval-data", "a.csv", *flags)
    return train(*flags, task="sequence-classification", data="a.csv", peft=LORA | HEAD, **keywords)


def test_a_lora_classifier_of_three_classes_loads_in_pipeline(train):
    tiny_models.save(
        "masked-lm", "model", initializer_range=0.2
    )  # It has no pooler, so training makes one up.
    status, output = classify(train, "--max-steps", 60, "--merge")
    assert status == 0 and "accuracy: 1.0000 (before training: 0." in output
    for folder in ("trained", "trained/merged"):
        answers = transformers.pipeline("text-classification", folder)(list(CLASSES))
        assert [answer["label"] for answer in answers] == list(CLASSES.values())
        loss = -sum(math.log(answer["score"]) for answer in answers) / 3
        assert loss == pytest.approx(read(f"{folder}/scores.json")["after"]["eval_loss"], abs=1e-4)
    assert read("trained/adapter/labels.json")["id2label"]["0"] == "high"


def test_a_classifier_too_large_to_merge_is_left_as_an_adapter_that_its_card_loads(train):
    status, output = classify(train, "--max-steps", 1, ram_bytes=2**20)
    assert status == 0 and "Merge: none" in output
    exec(Path("trained/README.md").read_text().split("```")[1].removeprefix("python"), found := {})
    assert found["model"].config.num_labels == 3


@pytest.mark.parametrize(("peft", "folder"), [(None, "trained"), (LORA, "trained/merged")])
def test_the_model_has_its_bases_type_and_keeps_a_small_update(train, peft, folder):
    load(tiny_models.save("causal-lm", "model"), dtype=torch.bfloat16).save_pretrained("model")
    flags = ("--max-steps", 2, "--lr", 1e-5 if peft is None else 1e-4, "--merge")
    assert train(*flags, peft=peft, model_arguments={"dtype": "float32"})[0] == 0
    shipped, exact = load(folder), load("trained/checkpoint-2", dtype=torch.float32)
    assert shipped.dtype == torch.bfloat16 and shipped.config.use_cache
    assert {one.dtype for one in load_file(f"{folder}/model.safetensors").values()} == {torch.bfloat16}
    names = [f"transformer.h.{at}.mlp.c_fc" for at in (0, 1)]

    def weights(model):
        layers = map(model.get_submodule, names)
        return torch.cat(
            [
                one.weight.float() + (one.get_delta_weight("default") if model is exact and peft else 0)
                for one in layers
            ]
        )

    update, kept = (weights(model) - weights(load("model")) for model in (exact, shipped))
    assert ((kept * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(dtype):
    step = torch.finfo(dtype).eps
    values = torch.tensor([[1.0], [0.0], [1 + step / 8], [-1 - step / 8]]).expand(4, 20_000)
    result = rounded(values, dtype, torch.Generator().manual_seed(0)).float()
    assert [row.unique().tolist() for row in result] == [[1], [0], [1, 1 + step], [-1 - step, -1]]
    torch.testing.assert_close(result.mean(dim=1), values[:, 0], atol=step / 50, rtol=0)


def test_a_config_that_names_no_type_leaves_it_to_the_weights(tiny_gpt2, tmp_path):
    load(tiny_gpt2, dtype=torch.float16).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read(tmp_path / "config.json") | {"dtype": None}))
    assert stored_dtype(Workload(model=str(tmp_path), task="causal-lm", seq_len=8)) == torch.float16


def test_the_card_has_the_run_and_replaces_no_file_of_the_users(train, tmp_path):
    Path("trained").mkdir()
    Path("trained/README.md").write_text("mine")
    for flags in (("--max-steps", 2), ("--max-steps", 3, "--resume"), ("--max-steps", 4, "--overwrite")):
        assert train(*flags)[0] == 0
        card = Path("trained/README-1.md").read_text()
        assert f"Steps: `{flags[1]}`" in card and "Data: `causal-lm.jsonl`" in card
    assert f"| perplexity | {read('trained/scores.json')['before']['perplexity']:.2f} |" in card
    assert str(tmp_path) not in card and "the red cat" not in card
    assert Path("trained/README.md").read_text() == "mine" and not Path("trained/README-2.md").exists()


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("/home/me/private/chat.jsonl", "chat.jsonl"),
        ("org/reviews", "org/reviews"),
        ("https://me:word@example.invalid/a/b.csv?sig=abc", "b.csv"),
        ("/models/mine/config.json", "mine"),
    ],
)
def test_a_source_is_named_without_its_place(source, name):
    assert public_name(source) == name


def test_scores_do_not_depend_on_the_batches(train):
    scores = []
    for size in (1, 5):
        train(
            "--max-steps",
            1,
            "--eval-split",
            7,
            "--overwrite",
            task="masked-lm",
            per_device_eval_batch_size=size,
        )
        scores.append(read("trained/scores.json")["before"])
        shutil.rmtree("out")
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


@pytest.mark.parametrize("has_namesake", [False, True])
def test_without_autofit_the_script_says_what_to_install(repository, tmp_path, has_namesake):
    shutil.copy(repository / "autofit/export/train.py.template", tmp_path / "train.py")
    if has_namesake:
        (tmp_path / "autofit").mkdir()
        (tmp_path / "autofit/__init__.py").write_text("raise RuntimeError")
    ended = subprocess.run(
        [sys.executable, "-S", "-E", tmp_path / "train.py"], capture_output=True, text=True
    )
    assert ended.returncode == 2 and "autofit-train" in ended.stderr and "Traceback" not in ended.stderr
    assert ("pip uninstall autofit" in ended.stderr) == has_namesake
