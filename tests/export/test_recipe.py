"""recipe.py in a script of the user's own, on the CPU and with real numbers."""

import ast
import builtins
import json
import os
import subprocess
import symtable
import sys
from importlib import import_module
from pathlib import Path

import pytest
import strategy_lab
import torch
import virtual_card
from strategy_lab import CPU, LLAMA, apart, card, forked

from autofit.cache import library_versions
from autofit.export.folder import recipe_files
from autofit.export.relocate import for_ranks
from autofit.process.launch import launched_ranks
from autofit.result import Candidate, SearchResult
from autofit.setup import Setup

pytestmark = pytest.mark.slow

RUN = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True, "optim": "sgd", "learning_rate": 0.1}


def export(folder, model="causal-lm", budget=CPU, *, edit=lambda result: result, **pins):
    plan = strategy_lab.plan(model, budget, **{"effective_batch": 8, "batch_size": 2, **pins})
    best = Candidate(recipe={}, vram_bytes=2**30 if budget.on_gpu else None)
    parts = {"budget": budget, "workload": plan.workload, "setup": plan.setup, "versions": library_versions()}
    folder.mkdir(exist_ok=True)
    for name, text in recipe_files(edit(SearchResult(best=best, candidates=[], **parts))).items():
        (folder / name).write_text(text)
    return plan


def imported(folder):
    """In a process in which autofit can no longer be imported."""
    for name in ["autofit", *(name for name in sys.modules if name.startswith("autofit."))]:
        sys.modules[name] = None
    sys.path.insert(0, str(folder))
    return import_module("recipe")


def rows(labels=None):
    generator = torch.Generator().manual_seed(0)
    samples = [torch.randint(5, 18, (4 + index % 7,), generator=generator).tolist() for index in range(16)]
    return [
        {
            "input_ids": ids,
            "attention_mask": [1] * len(ids),
            "labels": ids if labels is None else ids[0] % labels,
        }
        for ids in samples
    ]


def trainer_of(model, args, **parts):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    is_classifier = model.get_output_embeddings() is None
    collator = transformers.DataCollatorWithPadding if is_classifier else transformers.DataCollatorForSeq2Seq
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    data = rows(2 if is_classifier else None)
    return transformers.Trainer(
        model=model,
        args=args,
        train_dataset=data,
        eval_dataset=data,
        data_collator=collator(tokenizer),
        **parts,
    )


def trained_weights(folder, task, **overrides):
    recipe = imported(folder)
    torch.manual_seed(0)
    model = recipe.load_model()
    trainer_of(model, recipe.training_arguments(**RUN, output_dir=str(folder / "out"), **overrides)).train()
    return [weight.detach() for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize(
    ("task", "pins"),
    [
        ("causal-lm", {"loss": "chunked", "checkpointing": "full"}),
        ("causal-lm", {"packing": "on"}),
        ("sequence-classification", {}),
    ],
)
@apart
def test_it_gives_the_update_of_one_whole_batch(tmp_path, task, pins):
    export(tmp_path / "split", task, method="lora", **pins)
    export(tmp_path / "whole", task, method="lora", batch_size=8)
    split, whole = (forked(trained_weights, tmp_path / name, task) for name in ("split", "whole"))
    assert all(weight.any() for weight in whole)
    torch.testing.assert_close(split, whole, rtol=1e-4, atol=1e-6)


def undefined_names(text):
    def globals_in(table):
        own = {one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()}
        return own.union(*map(globals_in, table.get_children()))

    top = symtable.symtable(text, "recipe.py", "exec")
    defined = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
    return globals_in(top) - defined - {*vars(builtins), "__file__"}


@pytest.mark.parametrize(
    ("model", "gpus", "pins", "libraries"),
    [
        (LLAMA, 1, {"precision": "bf16", "autocast_cache": "off", "compile": "on"}, []),
        (LLAMA, 1, {"method": "qlora", "packing": "on", "loss": "chunked"}, ["peft", "bitsandbytes"]),
        (LLAMA, 2, {"method": "lora", "precision": "bf16", "fsdp": "shard"}, ["peft"]),
        (LLAMA, 2, {"zero": 3, "offload": "all", "kernels": "liger"}, ["deepspeed", "liger-kernel"]),
        (LLAMA | {"num_key_value_heads": 1}, 1, {"method": "head", "repeat_kv": "on"}, []),
        ("image-text", 1, {"method": "full"}, []),
        ("dpo", 1, {"method": "full"}, ["trl"]),
    ],
)
def test_it_is_whole_and_names_its_libraries(tmp_path, model, gpus, pins, libraries):
    with_own_batch = lambda result: result.replace(own_setup=result.setup)  # noqa: E731
    export(
        tmp_path, model, card("a100", gpus=gpus), edit=with_own_batch if gpus > 1 else lambda one: one, **pins
    )
    text = (tmp_path / "recipe.py").read_text()
    assert undefined_names(text) == set()
    imports = [
        ast.unparse(node)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert not [line for line in imports if "autofit" in line or "pydantic" in line]
    _, *lines = (tmp_path / "requirements.txt").read_text().splitlines()
    assert [line.partition("==")[0] for line in lines] == ["torch", "transformers", "accelerate", *libraries]
    assert f"transformers=={library_versions()['transformers']}" in lines


@apart
def test_edits_and_overrides_count_and_text_stays_text(tmp_path):
    name = "a'\"\n$x {y} \\"

    def with_name(result):
        return result.replace(workload=result.workload.replace(overrides={"label2id": {name: 0, "b": 1}}))

    export(tmp_path, "sequence-classification", method="lora", edit=with_name)
    for file, change in (("training_args.json", {"weight_decay": 0.25}), ("peft_config.json", {"r": 3})):
        (tmp_path / file).write_text(
            json.dumps(json.loads((tmp_path / file).read_text()) | change), "utf-8-sig"
        )
    recipe = imported(tmp_path)
    args, model = recipe.training_arguments(seed=7), recipe.load_model()
    assert (args.weight_decay, args.seed, model.peft_config["default"].r) == (0.25, 7, 3)
    assert model.config.id2label[0] == name
    assert recipe.load_model(num_labels=5)(torch.tensor([[5, 6]])).logits.shape == (1, 5)
    with pytest.raises(ValueError, match="takes epochs"):
        recipe.training_arguments(epochs=3)


@apart
def test_metrics_of_the_chunked_loss_are_those_of_the_standard_one(tmp_path):
    def evaluated(loss, reduce):
        export(tmp_path / loss, method="full", loss=loss)
        recipe = imported(tmp_path / loss)
        parts = {"compute_metrics": lambda seen: {"ids": seen.predictions[seen.label_ids > 0].tolist()}}
        args = recipe.training_arguments(output_dir=str(tmp_path / "out"))
        return trainer_of(recipe.load_model(), args, preprocess_logits_for_metrics=reduce, **parts).evaluate()

    chunked, standard = (
        forked(evaluated, loss, lambda logits, _: logits.argmax(-1)) for loss in ("chunked", "standard")
    )
    assert chunked["eval_ids"] == standard["eval_ids"] and len(set(standard["eval_ids"])) > 1
    assert chunked["eval_loss"] == pytest.approx(standard["eval_loss"])
    with pytest.raises(ChildProcessError, match="needs logits"):
        forked(evaluated, "chunked", lambda logits, _: logits[:, :-1].argmax(-1))


@pytest.mark.parametrize(
    ("version", "change", "words"),
    [
        ("4.50.0", {}, r"transformers 4\.57 or later, and this is 4\.50\.0; .*requirements\.txt"),
        (None, {"not_yet_there": True}, "a newer transformers than .*, which has no not_yet_there"),
        (
            None,
            {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"later": 2}},
            "has no later",
        ),
    ],
)
@apart
def test_it_says_as_it_is_imported_that_a_library_is_too_old(tmp_path, version, change, words):
    from importlib import metadata

    export(tmp_path, edit=lambda result: result.replace(setup=Setup(training=change)))
    real = metadata.version
    metadata.version = lambda name: version if version and name == "transformers" else real(name)
    with pytest.raises(ImportError, match=words):
        imported(tmp_path)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "1",
            "WORLD_SIZE": "4",
            "LOCAL_RANK": "0",
            "SLURM_NTASKS": "4",
        },
        {"RANK": "0", "WORLD_SIZE": "1"},
    ],
    ids=["python", "sbatch", "only-a-rank"],
)
@apart
def test_deepspeed_starts_with_no_launcher(tmp_path, variables):
    export(tmp_path, method="full", zero=2)
    os.environ.update(variables)
    recipe = imported(tmp_path)
    args = recipe.training_arguments(max_steps=1, save_strategy="no", output_dir=str(tmp_path / "out"))
    trainer = trainer_of(recipe.load_model(), args)
    trainer.train()
    assert trainer.is_deepspeed_enabled and trainer.model_wrapped.train_batch_size() == 8


def test_under_plain_python_a_recipe_for_two_starts_both(tmp_path):
    export(tmp_path, budget=CPU.replace(gpus=2), method="full")
    (tmp_path / "script.py").write_text(
        "import sys\nsys.modules['autofit'] = sys.modules['deepspeed'] = None\nimport recipe\n"
        "args = recipe.training_arguments()\n"
        "open(f'rank-{args.process_index}', 'w').write(str((args.world_size, args.gradient_accumulation_steps)))\n"
    )
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, capture_output=True, timeout=300)
    assert [file.read_text() for file in tmp_path.glob("rank-*")] == ["(2, 2)"] * 2


def test_a_recipe_for_one_card_keeps_its_batch_and_its_cap_where_two_are_in_sight(tmp_path):
    export(tmp_path, LLAMA, card("t4", vram_bytes=4 * 2**30), method="full")

    def seen():
        sys.path.insert(0, str(tmp_path))
        args = import_module("recipe").training_arguments()
        return (
            args.train_batch_size * args.gradient_accumulation_steps,
            torch.cuda.get_per_process_memory_fraction(),
        )

    batch, share = virtual_card.on_card(seen, gpus=2)
    assert batch == 8 and 0.2 < share < 4 / 14


def test_the_tasks_of_srun_are_the_ranks():
    os.environ.update(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1", SLURM_LOCALID="1", SLURM_STEP_NUM_NODES="1")
    assert (launched_ranks(), os.environ["RANK"]) == (2, "1")
    assert Path(os.environ["AUTOFIT_STORE"]).name.startswith("autofit-slurm")


@pytest.mark.parametrize(
    ("fitted", "ranks", "batch"), [(1, 2, (6, 1)), (1, 3, (4, 1)), (2, 1, (6, 4)), (2, 3, (4, 2))]
)
def test_other_numbers_of_ranks_keep_the_effective_batch(fitted, ranks, batch):
    setup = Setup(training={"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2})
    assert for_ranks(setup, fitted, ranks).batch == batch
