"""Give a class or a score to a text, a pair of texts or an image, or a tag to each word."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autofit.data import columns, media
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.table import as_text, is_blank
from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tensor
from autofit.setup import Workload
from autofit.tasks import pixels, tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw, as_list
from autofit.tasks.tokens import Batch, Row


class SequenceClassification(Task):
    name = "sequence-classification"
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    new_head = True

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        if config.is_encoder_decoder:
            ids[-1] = config.eos_token_id
        return {"input_ids": ids, "labels": _sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len, workload.pad_to)
        if config.is_encoder_decoder:
            # BART and T5 classify from the closing token, which a cut must not remove.
            last = batch["attention_mask"].sum(dim=1, keepdim=True) - 1
            batch["input_ids"].scatter_(1, last, config.eos_token_id)
        return {**batch, "labels": _class_labels(rows, config)}

    def roles(self, finder: ColumnFinder) -> Roles:
        inputs = finder.chosen or finder.together(columns.TEXT_PAIRS)
        if len(inputs) > 2:
            raise finder.error("cannot be classified by three texts", "give --text-column one or two names")
        if len(inputs) == 2:
            answer = finder.named(columns.LABEL, inputs)
            if answer is None and finder.chosen:
                return Roles(inputs[:1], inputs[1])
            return Roles(inputs, answer or finder.answer(columns.LABEL, inputs))
        return finder.input_and_answer(columns.TEXT, columns.LABEL)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        sample = super().read(row, roles, encoder, note)
        if sample is not None and any(map(is_blank, sample.inputs)):
            note("Pairs with one empty text are kept")
        return sample

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        sides = zip(*(sample.inputs for sample in samples), strict=True)
        encoded = encoder.inputs(*([as_text(value) for value in side] for side in sides))
        is_pair = len(samples[0].inputs) == 2
        names = ["input_ids", "token_type_ids"] if is_pair and "token_type_ids" in encoded else ["input_ids"]
        return {**{name: encoded[name] for name in names}, "labels": [sample.answer for sample in samples]}


class TokenClassification(Task):
    name = "token-classification"
    auto_class = "AutoModelForTokenClassification"
    peft_task = "TOKEN_CLS"
    new_head = True
    labels_tokens = True
    # Byte-level tokenizers need this to take text that is already split into words.
    processor_options = {"add_prefix_space": True}

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        ids = tokens.uneven_ids(config, workload, index)
        return {"input_ids": ids, "labels": ids % config.num_labels}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        labels = tokens.token_labels(rows, workload.seq_len, workload.pad_to)
        check_class_count(int(labels.numpy().max()) + 1, config)
        return {**tokens.encoder_inputs(rows, config, workload.seq_len, workload.pad_to), "labels": labels}

    def roles(self, finder: ColumnFinder) -> Roles:
        return finder.input_and_answer(columns.WORDS, columns.TAGS)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        if (sample := super().read(row, roles, encoder, note)) is None:
            return None
        words, tags = [as_text(word) for word in as_list(sample.inputs[0])], as_list(sample.answer)
        if len(words) != len(tags):
            raise BadInput(f"there are {len(words)} words but {len(tags)} tags; give one per word")
        return Raw((words,), tags)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        if not encoder.tokenizer.is_fast:
            raise BadInput("this tokenizer cannot tell which word a token is from; give encoded data")
        sentences = [sample.inputs[0] for sample in samples]
        encoded = encoder.inputs(sentences, is_split_into_words=True)
        labels = [_first_pieces(encoded.word_ids(at), sample.answer) for at, sample in enumerate(samples)]
        return {"input_ids": encoded["input_ids"], "labels": labels}


def _first_pieces(words: Sequence[int | None], tags: Sequence[int]) -> list[int]:
    """Each word's tag on its first token. Its other tokens and the special ones are not scored."""
    return [
        tokens.IGNORED if word is None or word == previous else int(tags[word])
        for previous, word in zip([None, *words], words, strict=False)
    ]


class ImageClassification(Task):
    name = "image-classification"
    auto_class = "AutoModelForImageClassification"
    new_head = True
    has_length = False
    input_name = "pixel_values"
    processor_class = "AutoImageProcessor"

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        values = np.random.default_rng(index).random(pixels.image_shape(config), dtype=np.float32)
        return {"pixel_values": values, "labels": _sample_label(config, index)}

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        import torch

        images = np.stack([np.asarray(tokens.required(row, "pixel_values"), np.float32) for row in rows])
        height, width = images.shape[-2:]
        _, fitted_height, fitted_width = pixels.image_shape(config)
        if height * width > fitted_height * fitted_width:
            raise BadInput(
                f"the images are {height}×{width}, but memory is fitted for {fitted_height}×{fitted_width}; "
                f"resize them, or pass --set image_size={max(height, width)}"
            )
        values = torch.from_numpy(images.reshape(len(rows), -1, height, width))
        return {"pixel_values": values, "labels": _class_labels(rows, config)}

    def roles(self, finder: ColumnFinder) -> Roles:
        return finder.input_and_answer(columns.IMAGE, columns.LABEL)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        side = encoder.seq_len and _least_side(encoder.config)
        return {
            "pixel_values": [media.store_image(sample.inputs[0], encoder.folder, side) for sample in samples],
            "labels": [sample.answer for sample in samples],
        }

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        channels = pixels.image_shape(encoder.config)[0]
        image = media.load_image(stored["pixel_values"], channels, _least_side(encoder.config))
        return {**stored, "pixel_values": encoder.processor([image])["pixel_values"][0]}


def _least_side(config: ModelConfig) -> int:
    """Large enough that the processor's own resizing gives nearly the pixels that the whole image would."""
    return max(2 * max(pixels.image_shape(config)[1:]), 2 * pixels.USUAL_SIDE)


def _sample_label(config: ModelConfig, index: int) -> object:
    if config.num_labels == 1:
        return float(index % 2)
    if config.problem_type in ("regression", "multi_label_classification"):
        return np.eye(1, config.num_labels, index % config.num_labels, dtype=np.float32)[0]
    return index % config.num_labels


def check_class_count(count: int, config: ModelConfig) -> None:
    if count > config.num_labels:
        raise BadInput(
            f"the data has {count} classes, but the model's head has {config.num_labels}; pass --set num_labels={count}"
        )


def _class_labels(rows: Sequence[Row], config: ModelConfig) -> Tensor:
    import torch

    labels = np.stack([np.asarray(tokens.labels_of(row)) for row in rows])
    if labels.dtype.kind not in "biuf":
        raise BadInput(f"an encoded sample has the label {labels.flat[0]!s}; give class numbers instead")
    if labels.size == len(rows):
        labels = labels.reshape(-1)
    if labels.ndim > 1 or config.num_labels == 1 or config.problem_type == "regression":
        return torch.from_numpy(labels.astype(np.float32))
    if (labels % 1).any():
        raise BadInput("the labels are not whole numbers; for regression, pass --set num_labels=1")
    check_class_count(int(labels.max()) + 1, config)
    return torch.from_numpy(labels.astype(np.int64))
