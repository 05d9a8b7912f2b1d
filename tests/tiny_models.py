"""Tiny random models with working tokenizers, and data that they can learn. Nothing needs a network."""

import copy
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np

from autofit.tasks import get_task

ANIMALS = ("cat", "dog", "bird", "fish")
COLOURS = ("red", "green", "blue", "black")
WORDS = ("the", "is", "good", "bad", "user", "assistant", ":", *ANIMALS, *COLOURS)
SPECIAL_TOKENS = ("[PAD]", "[EOS]", "[UNK]", "[BOS]", "[MASK]")
VOCABULARY = {token: index for index, token in enumerate((*SPECIAL_TOKENS, *WORDS))}
ROWS = 64
SAMPLING_RATE = 16_000

_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_BERT = ("bert", {**_LAYERS, "vocab_size": 64, "max_position_embeddings": 128})
_LLAMA = {**_TOKENS, **_LAYERS, "num_key_value_heads": 2, "max_position_embeddings": 128}
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "causal-lm": (
        "gpt2",
        {**_TOKENS, "pad_token_id": None, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128},
    ),
    "masked-lm": _BERT,
    "sequence-classification": _BERT,
    "token-classification": _BERT,
    "seq2seq": (
        "t5",
        {**_TOKENS, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "image-classification": ("vit", {**_LAYERS, "image_size": 32, "patch_size": 8}),
    "speech-seq2seq": (
        "whisper",
        {**_TOKENS, "d_model": 32, "num_mel_bins": 16, "decoder_start_token_id": 3}
        | {"max_source_positions": 50, "max_target_positions": 64, "begin_suppress_tokens": None}
        | {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
        | {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 64},
    ),
    "dpo": ("llama", _LLAMA),
    "embedding": _BERT,
    "image-text": (
        "llava",
        {"text_config": {"model_type": "llama", **_LLAMA}, "image_token_id": len(VOCABULARY)}
        | {
            "vision_config": {"model_type": "clip_vision_model", **_LAYERS, "image_size": 16, "patch_size": 8}
        },
    ),
}
# It takes a turn's content only as parts, as many vision-language models' do.
IMAGE_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} : {% for part in turn.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }} {% endfor %}[EOS] {% endfor %}"
    "{{ 'assistant : ' if add_generation_prompt }}"
)
_TEMPLATES = {
    "llama": "$A",
    "llava": "$A",
    "gpt2": "$A",
    "bert": "[BOS] $A [EOS]",
    "t5": "$A [EOS]",
    "whisper": "[BOS] $A [EOS]",
}


def config(task_name: str, **overrides: Any) -> Any:
    import transformers

    model_type, settings = _MODELS[task_name]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**settings, **overrides}))


def save(task_name: str, folder: Path | str, **config_overrides: Any) -> Path:
    """Write a model for the task, with its tokenizer or processor, and return the folder."""
    import torch
    import transformers

    settings = config(task_name, **config_overrides)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(transformers, get_task(task_name).auto_class).from_config(settings)
    model.save_pretrained(folder)
    for part in _processor_parts(settings):
        part.save_pretrained(folder)
    return Path(folder)


def _processor_parts(settings: Any) -> list[Any]:
    import transformers

    if settings.model_type == "vit":
        side = settings.image_size
        return [transformers.ViTImageProcessorPil(size={"height": side, "width": side})]
    parts = [_tokenizer(_TEMPLATES[settings.model_type])]
    if settings.model_type == "llava":
        parts[0].add_tokens(["<image>"], special_tokens=True)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        template = IMAGE_TEMPLATE.replace("MARK", "<image>")
        return [
            transformers.LlavaProcessor(
                images, parts[0], 8, "default", template, num_additional_image_tokens=1
            )
        ]
    if settings.model_type == "whisper":
        seconds = settings.max_source_positions // 50
        parts.append(transformers.WhisperFeatureExtractor(settings.num_mel_bins, chunk_length=seconds))
    return parts


def _tokenizer(template: str) -> Any:
    """One token per word, so that a test can count them."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        single=template,
        pair=f"{template} $B:1 [EOS]:1",
        special_tokens=[(token, VOCABULARY[token]) for token in ("[BOS]", "[EOS]")],
    )
    names = ("pad_token", "eos_token", "unk_token", "bos_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, **dict(zip(names, SPECIAL_TOKENS, strict=True))
    )


def write_data(task_name: str, folder: Path | str) -> Path:
    """Write a JSON Lines file for the task, with any images or audio beside it, and return the file."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{task_name}.jsonl"
    path.write_text("".join(json.dumps(_row(task_name, index, folder)) + "\n" for index in range(ROWS)))
    return path


def _row(task_name: str, index: int, folder: Path) -> dict[str, Any]:
    animal, colour, verdict = ANIMALS[index % 4], COLOURS[index % 4], ("bad", "good")[index % 2]
    text = " ".join([f"the {colour} {animal} is {verdict}"] * (1 + index % 3))
    match task_name:
        case "sequence-classification":
            return {"text": text, "label": verdict}
        case "token-classification":
            words = text.split()
            return {"tokens": words, "tags": ["ANIMAL" if word in ANIMALS else "O" for word in words]}
        case "seq2seq":
            return {"source": text, "target": f"{animal} {verdict}"}
        case "image-classification":
            return {"image": write_image(folder / f"{colour}.png", colour).name, "label": verdict}
        case "dpo":
            return {"prompt": text.rpartition(" ")[0], "chosen": "good", "rejected": f"bad {animal}"}
        case "embedding":
            return {"anchor": f"the {colour}", "positive": text}
        case "image-text":
            image = write_image(folder / f"{colour}.png", colour).name
            return {"image": image, "question": " ".join(["the"] * (1 + index % 3)), "answer": text}
        case "speech-seq2seq":
            tone = write_tone(folder / f"{animal}.wav", hertz=400 * (1 + index % 4))
            return {"audio": tone.name, "text": f"the {animal}"}
    return {"text": text}


def write_image(path: Path, colour: str) -> Path:
    from PIL import Image

    Image.new("RGB", (40, 24), colour).save(path)
    return path


def write_tone(path: Path, hertz: int, rate: int = SAMPLING_RATE, seconds: float = 0.5) -> Path:
    samples = np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**14).astype("<i2").tobytes())
    return path


def prepare(data, workload, config):
    from autofit.samples.dataset import samples_of
    from autofit.samples.reading import Reading

    return samples_of(Reading(data, workload, config))
