"""train.py beside TRL's assistant-only loss: the same chat data, model and settings, for 50 steps on the CPU."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import needs
from checks import Check, at_least, at_most, conclude

import autofit

STEPS, BATCH, LENGTH, RATE, WARMUP = 50, 2, 128, 2e-4, 2
THINGS = ["apples", "books", "coins", "lamps", "tickets", "stamps", "plates", "keys"]


def dialogue(draw: random.Random) -> dict[str, Any]:
    turns = [{"role": "system", "content": "Be brief."}] if draw.random() < 0.8 else []
    for _ in range(draw.randint(1, 2)):
        first, second, thing = draw.randint(2, 50), draw.randint(2, 50), draw.choice(THINGS)
        turns.append({"role": "user", "content": f"I have {first} {thing} and get {second}. How many?"})
        turns.append({"role": "assistant", "content": f"You have {first + second} {thing}."})
    return {"messages": turns}


def scored(trainer: Any) -> list[tuple[list[int], list[int]]]:
    """Each training sample's tokens and labels, as the model gets them."""
    batches = (trainer.data_collator([row]) for row in trainer.train_dataset)
    return [(batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) for batch in batches]


def with_trl(model: str, folder: Path, adapter: Any) -> Any:
    import datasets
    import transformers
    import trl

    data = {
        name: datasets.Dataset.from_list(json.loads((folder / f"{name}.json").read_text()))
        for name in ("train", "eval")
    }
    settings = trl.SFTConfig(
        output_dir=str(folder / "trl"),
        assistant_only_loss=True,
        max_length=LENGTH,
        max_steps=STEPS,
        learning_rate=RATE,
        warmup_steps=WARMUP,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    transformers.set_seed(settings.seed)
    return trl.SFTTrainer(
        model, settings, train_dataset=data["train"], eval_dataset=data["eval"], peft_config=adapter
    )


def main() -> Iterator[Check]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=needs.SMALL_MODEL)
    model, draw = parser.parse_args().model, random.Random(0)
    needs.hub_model(model)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        train, held_out = folder / "train.json", folder / "eval.json"
        for path, count in ((train, 200), (held_out, 12)):
            path.write_text(json.dumps([dialogue(draw) for _ in range(count)]))
        recipe = {
            "method": "lora",
            "precision": "fp32",
            "batch_size": BATCH,
            "checkpointing": "off",
            "loss": "standard",
        }
        job = {"data": train, "device": "cpu", "predict": True, "seq_len": LENGTH, "effective_batch": BATCH}
        best = autofit.find(model, out=folder / "export", **job, **recipe).best
        ours, trl_trainer = (
            scored(best.trainer(train_dataset=train)),
            with_trl(model, folder, best.peft_config),
        )
        same = sum(one == other for one, other in zip(ours, scored(trl_trainer), strict=True))
        yield at_least("samples with the same tokens and labels", same, len(ours))
        flags = [
            "--data",
            train,
            "--eval-data",
            held_out,
            "--max-steps",
            STEPS,
            "--lr",
            RATE,
            "--warmup",
            WARMUP,
        ]
        command = [sys.executable, "export/train.py", *map(str, flags)]
        output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(output.partition("{")[0])
        loss = float(re.findall(r"^eval_loss: (\S+)", output, re.MULTILINE)[-1])
        trl_trainer.train()
        reference = trl_trainer.evaluate()["eval_loss"]
    print(f"Evaluation loss after {STEPS} steps: {loss:.4f}, and {reference:.4f} with TRL.")
    yield at_most("the evaluation losses differ by", abs(loss / reference - 1), 0.005, ".2%")


if __name__ == "__main__":
    conclude(main())
