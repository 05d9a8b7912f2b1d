"""Seeded data of the shapes that people bring, and small models with real tokenizers to train on it."""

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import small_models
import soundfile
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_CHAT = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_letters = random.Random(0)
_WORDS = ["".join(_letters.choices("etaoinshrdlcumwfgypbvk", k=_letters.randint(2, 9))) for _ in range(3000)]


def text(draw: random.Random, words: float) -> str:
    return " ".join(draw.choices(_WORDS, k=max(int(words), 1)))


def save_model(name: str, folder: Path) -> Path:
    changes = {"whisper": {"max_source_positions": 1500, "vocab_size": 8000, "decoder_start_token_id": 1}}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "begin_suppress_tokens": None}
    model = small_models.save(name, folder, **(changes[name] | special if name in changes else {}))
    if name == "vit":
        transformers.ViTImageProcessorPil().save_pretrained(model)
        return model
    if name == "whisper":
        transformers.WhisperFeatureExtractor().save_pretrained(model)
    return with_tokenizer(model)


def with_tokenizer(model: Path) -> Path:
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=7000,
        special_tokens=["<pad>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces.train_from_iterator([text(random.Random(0), 50_000)], trainer)
    names = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, chat_template=_CHAT, **names
    ).save_pretrained(model)
    return model


def _lines(path: Path, rows: Iterable[Any]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def photos(folder: Path, draw: random.Random, scale: float) -> Path:
    """Twelve megapixels each, as a phone takes them. Some are progressive, and one is a PNG."""
    for index in range(int(16 * scale)):
        (folder / "ab"[index % 2]).mkdir(exist_ok=True)
        if index < 16:
            noise = np.random.default_rng(index).integers(0, 256, (48, 64, 3), dtype=np.uint8)
            path = folder / "ab"[index % 2] / f"{index}.{'png' if index == 15 else 'jpg'}"
            Image.fromarray(noise).resize((4032, 3024)).save(
                path, progressive=index % 5 == 0, compress_level=1
            )
        else:
            (folder / "ab"[index % 2] / f"{index}.jpg").hardlink_to(next(folder.glob(f"*/{index % 15}.jpg")))
    return folder


def books(folder: Path, draw: random.Random, scale: float) -> Path:
    return _lines(folder / "books.jsonl", ({"text": text(draw, 20_000 * scale)} for _ in range(128)))


def one_line(folder: Path, draw: random.Random, scale: float) -> Path:
    """A line of 40 MB among short ones."""
    lines = [*(text(draw, 30) for _ in range(64)), f"{text(draw, 6000)} " * int(1000 * scale)]
    (folder / "corpus.txt").write_text("\n".join(lines))
    return folder / "corpus.txt"


def chat(folder: Path, draw: random.Random, scale: float) -> Path:
    """Short dialogues, and the one long one last."""

    def dialogue(words: float) -> dict[str, Any]:
        roles = ["user", "assistant"] * draw.randint(1, 3)
        return {
            "messages": [
                {"role": role, "content": text(draw, words if role == "assistant" else 6)} for role in roles
            ]
        }

    rows = [dialogue(draw.lognormvariate(2, 0.6)) for _ in range(int(500 * scale))]
    return _lines(folder / "chat.jsonl", [*rows, dialogue(3000)])


def reviews(folder: Path, draw: random.Random, scale: float) -> Path:
    lines = (
        f"{text(draw, draw.lognormvariate(3.5, 1))},{draw.randint(1, 5)}\n" for _ in range(int(2000 * scale))
    )
    (folder / "reviews.csv").write_text("text,label\n" + "".join(lines))
    return folder / "reviews.csv"


def articles(folder: Path, draw: random.Random, scale: float) -> Path:
    from pyarrow import Table, parquet

    rows = [
        {"article": text(draw, draw.lognormvariate(6, 1)), "summary": text(draw, 30)}
        for _ in range(int(500 * scale))
    ]
    parquet.write_table(Table.from_pylist(rows), folder / "articles.parquet")
    return folder / "articles.parquet"


def speech(folder: Path, draw: random.Random, scale: float) -> Path:
    """Clips that fill Whisper's 30 seconds, in stereo at 48 kHz."""
    for index in range(4):
        samples = np.random.default_rng(index).uniform(-0.1, 0.1, (30 * 48_000, 2))
        soundfile.write(folder / f"{index}.wav", samples, 48_000)
    rows = ({"audio": f"{index % 4}.wav", "text": text(draw, 40)} for index in range(int(24 * scale)))
    return _lines(folder / "speech.jsonl", rows)


def rows(folder: Path, draw: random.Random, scale: float) -> Path:
    """A million at a scale of ten, with one long row last."""
    short = ({"text": text(draw, 4)} for _ in range(int(100_000 * scale) - 1))
    return _lines(folder / "rows.jsonl", [*short, {"text": text(draw, 500)}])


# Each shape with the models that train on it.
SHAPES: dict[str, tuple[Callable[[Path, random.Random, float], Path], tuple[str, ...]]] = {
    "chat": (chat, ("llama", "gpt2")),
    "photos": (photos, ("vit",)),
    "books": (books, ("llama", "bert-mlm")),
    "reviews": (reviews, ("bert-sequences",)),
    "speech": (speech, ("whisper",)),
    "articles": (articles, ("t5",)),
    "one line": (one_line, ("gpt2",)),
    "rows": (rows, ("llama",)),
}
