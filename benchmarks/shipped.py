"""Take a chat model, a classifier and Whisper from a search to a saved model that loads without autofit.

Each is searched on the CPU and trained by its export's train.py. Another Python, in which autofit cannot be imported,
then runs the saved model in `pipeline` on held-out samples. Whisper's speech is made by espeak-ng.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import needs
from checks import Check, Skipped, at_most, conclude, holds, parser_for

Row = dict[str, Any]
TRAINED, HELD_OUT = 96, 12
THINGS = ("lamp", "chair", "kettle", "bicycle", "jacket", "radio", "carpet", "camera", "mirror", "ladder")
TOPICS = {
    "billing": ("I was charged twice for the {}", "please refund the {}", "the invoice for my {} is wrong"),
    "delivery": ("my {} has not arrived", "where is the parcel with my {}", "the {} was shipped late"),
    "repair": ("the {} is broken", "my {} stopped working", "can you fix a cracked {}"),
}
# It prints the model's type and its answers. A module that is None cannot be imported.
USE = """
import json, sys
sys.modules["autofit"] = None
import soundfile, soxr, transformers
task, folder, inputs = json.loads(sys.argv[1])
model = transformers.pipeline(task, folder)
if task == "text-generation":
    answers = [model(one, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"] for one in inputs]
elif task == "text-classification":
    answers = [model(one)[0]["label"] for one in inputs]
else:
    assert model.model.generation_config.language == "de"
    answers = [model(soxr.resample(*soundfile.read(one), 16000), num_beams=1)["text"] for one in inputs]
print(json.dumps([str(model.model.dtype), answers]))
"""


def ticket(draw: random.Random, folder: Path) -> tuple[Row, Any, str]:
    """A row, the input of `pipeline`, and the right answer."""
    topic = draw.choice(list(TOPICS))
    text = draw.choice(TOPICS[topic]).format(draw.choice(THINGS))
    return {"text": text, "label": topic}, text, topic


def dialogue(draw: random.Random, folder: Path) -> tuple[Row, Any, str]:
    _, text, topic = ticket(draw, folder)
    asked = [{"role": "system", "content": "Route it."}, {"role": "user", "content": text}]
    answer = f"Sent to {topic}."
    return {"messages": [*asked, {"role": "assistant", "content": answer}]}, asked, answer


def speech(draw: random.Random, folder: Path) -> tuple[Row, Any, str]:
    words = (
        ("Öffne", "Schließe", "Prüfe"),
        ("das Ventil", "die Klappe", "den Schieber"),
        ("links", "rechts", "oben"),
    )
    text = " ".join(map(draw.choice, words))
    file = folder / f"{draw.getrandbits(64)}.wav"
    voice = ["-v", "de", "-s", str(draw.randint(130, 190)), "-p", str(draw.randint(30, 70))]
    subprocess.run(["espeak-ng", *voice, "-w", file, text], check=True)
    return {"audio": file.name, "text": text}, str(file), text


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    sample: Callable[[random.Random, Path], tuple[Row, Any, str]]
    pipeline: str
    measure: str
    search: str
    train: str


_BERT = ("distilbert/distilbert-base-uncased", "float32", ticket, "text-classification", "f1")
_CHAT = (needs.SMALL_MODEL, "bfloat16", dialogue, "text-generation", "perplexity")
_WHISPER = ("openai/whisper-tiny", "float32", speech, "automatic-speech-recognition", "wer")
CASES = {
    "chat, full": Case(*_CHAT, "--method full", "--max-steps 16 --lr 1e-4"),
    "chat, LoRA": Case(*_CHAT, "--method lora", "--max-steps 16 --lr 1e-3"),
    "classifier, LoRA": Case(*_BERT, "--method lora", "--max-steps 40 --lr 1e-3"),
    "Whisper, LoRA": Case(*_WHISPER, "--method lora --language de", "--max-steps 12 --lr 1e-3"),
}


def python(folder: Path, *words: str) -> str:
    ended = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    if ended.returncode:
        raise ChildProcessError(ended.stdout + ended.stderr)
    return ended.stdout


def checks(name: str, case: Case, folder: Path) -> Iterator[Check]:
    draw = random.Random(0)
    rows, inputs, right = zip(*(case.sample(draw, folder) for _ in range(TRAINED + HELD_OUT)), strict=True)
    for file, part in (("train.jsonl", rows[HELD_OUT:]), ("test.jsonl", rows[:HELD_OUT])):
        (folder / file).write_text("".join(json.dumps(row) + "\n" for row in part))
    pins = "--device cpu --precision fp32 --batch-size 4 --effective-batch 4 --max-trials 1"
    python(folder, "-m", "autofit", case.model, *f"--data train.jsonl --out out {pins} {case.search}".split())
    python(folder, *f"out/train.py --data train.jsonl --eval-data test.jsonl {case.train}".split())
    scores = json.loads((folder / "trained/scores.json").read_text())
    before, after = (scores[when][case.measure] for when in ("before", "after"))
    is_better = after > before if case.measure == "f1" else after < before
    yield Check(f"{name}: {case.measure}", f"{before:.3g} to {after:.3g}", "must improve", is_better)
    printed = python(folder, "-c", USE, json.dumps([case.pipeline, "trained", inputs[:HELD_OUT]]))
    dtype, answers = json.loads(printed.splitlines()[-1])
    yield holds(f"{name}: `pipeline` loads it in {case.dtype}", dtype == f"torch.{case.dtype}")
    wrong = sum(answer.strip() != wanted for answer, wanted in zip(answers, right, strict=False))
    yield at_most(f"{name}: wrong answers of {HELD_OUT} in `pipeline`", wrong, HELD_OUT // 2)


def main() -> Iterator[Check | Skipped]:
    only = parser_for(__doc__).parse_args().only
    for name, case in CASES.items():
        if not only.search(name):
            continue
        try:
            needs.hub_model(case.model)
            if case.sample is speech and shutil.which("espeak-ng") is None:
                raise Skipped(f"{name} needs espeak-ng")
        except Skipped as skipped:
            yield skipped
            continue
        with tempfile.TemporaryDirectory() as folder:
            yield from checks(name, case, Path(folder))


if __name__ == "__main__":
    conclude(main())
