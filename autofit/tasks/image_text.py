"""Answer in text about images, with a decoder-only vision-language model."""

import base64
import difflib
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from autofit.data import columns, media
from autofit.data.columns import ColumnFinder, Roles
from autofit.data.conversations import Note
from autofit.data.limits import spelled_value
from autofit.data.table import is_blank, optional
from autofit.errors import BadInput
from autofit.library_types import ModelConfig, Tensor
from autofit.setup import Images, Workload
from autofit.tasks import pixels, tokens
from autofit.tasks.base import Columns
from autofit.tasks.causal_lm import CausalLm
from autofit.tasks.chat import IMAGE
from autofit.tasks.encoding import Encoder, Raw
from autofit.tasks.tokens import Batch, Ids, Row

IMAGE_COLUMNS = ("images", "image", "img", "image_path", "image_paths", "image_file", "file_name")
_IMAGE_PARTS = ("image", "image_url", "input_image")
# Where LLaVA's and LLaMA-Factory's data has an image.
_TAG = "<image>"
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_QFORMER_POSITIONS = 512
_CROSS_MASK = "cross_attention_mask"


class ImageText(CausalLm):
    """A raw sample is a conversation with IMAGE where each image goes. Its `answer` holds the images.

    The length counts the text alone. Each image's tokens come on top.
    """

    name = "image-text"
    auto_class = "AutoModelForImageTextToText"
    other_auto_classes = ()
    processor_class = "AutoProcessor"
    needs_prompt = False
    # A batch may have no image, and the model may have an audio tower too.
    default_arguments = {"ddp_find_unused_parameters": True}

    def supports(self, config: ModelConfig) -> bool:
        return not config.is_encoder_decoder and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        images, placeholder = _fitted(workload), pixels.image_token(config)
        ids = tokens.random_ids(config, _length(workload), index)
        marks = [value for key, value in vars(config).items() if "token_i" in key and type(value) is int]
        ids[np.isin(ids, marks)] = np.setdiff1d(ids, marks)[0]
        is_image = np.zeros(len(ids), dtype=bool)
        for at in range(images.count):
            start = 1 + at * (images.tokens + 1)
            is_image[start : start + images.tokens] = True
        ids[is_image] = placeholder or 0
        row: dict[str, Any] = {"input_ids": ids, "labels": np.where(is_image, tokens.IGNORED, ids)}
        names = pixels.argument_names(config) or ()
        row |= {name: is_image.astype(np.int64) for name in _TOKEN_TYPES if name in names}
        if images.count:
            row |= pixels.inputs_for(config, workload, (images.width, images.height), images.count)
            if "qformer_input_ids" in names:  # InstructBLIP's Q-Former reads the text too.
                row["qformer_input_ids"] = np.ones((1, min(workload.seq_len, _QFORMER_POSITIONS)), np.int64)
            if _CROSS_MASK in names:
                row[_CROSS_MASK] = np.ones((len(ids), *row["pixel_values"].shape[1:3]), dtype=np.int64)
        return row

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        import torch

        batch = super().collate(rows, config, workload.replace(seq_len=_length(workload)))
        # Some of these models need a mask. Padding on the right need not be in it.
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        names, length = pixels.argument_names(config), batch["input_ids"].shape[1]
        for name in dict.fromkeys(name for row in rows for name in row):
            if name in batch or (names and name not in names):
                continue
            if name in (*_TOKEN_TYPES, _CROSS_MASK):
                like = next(np.asarray(row[name]) for row in rows if name in row)
                blank = np.zeros((length, *like.shape[1:]), like.dtype)
                parts = [np.asarray(row.get(name, blank))[None, :length] for row in rows]
            else:
                parts = [np.asarray(row[name]) for row in rows if name in row]
            batch[name] = _joined(parts)
        return batch

    def roles(self, finder: ColumnFinder) -> Roles:
        column = next(iter(finder.every(IMAGE_COLUMNS)), None)
        finder.chosen = tuple(name for name in finder.chosen if name != column)
        is_dialogue = finder.every(columns.DIALOGUE["chat"]) or finder.every(columns.DIALOGUE["reply"])
        caption = finder.chosen[:1] or finder.every(("caption", "text", "description"))[:1]
        if len(finder.chosen) > 1:
            parts = {"prompt": finder.chosen[:1], "reply": finder.chosen[1:2]}
        elif finder.chosen and isinstance(finder.table.examples[finder.chosen[0]], list):
            parts = {"chat": finder.chosen}
        elif is_dialogue and not finder.chosen:
            parts = finder.dialogue("text")
        elif caption:
            asked = finder.every(columns.DIALOGUE["prompt"])
            parts = {"reply": caption, **({"prompt": asked} if asked else {})}
        else:
            step = "name them with --text-column QUESTION,ANSWER"
            raise finder.error("has neither messages, a question and its answer, nor a caption", step)
        return Roles(tuple(name for found in parts.values() for name in found), column, parts)

    def read(self, row: Row, roles: Roles, encoder: Encoder, note: Note) -> Raw | None:
        if not encoder.template.exists:
            raise BadInput(
                "the model has no chat template to place the images; give its instruction-tuned version"
            )
        inline: list[object] = []
        marked = {**row, **{name: _marked(optional(row, name), inline) for name in roles.inputs}}
        if (sample := super().read(marked, roles, encoder, note)) is None:
            return None
        turns, tools = sample.inputs
        listed = _listed(optional(row, roles.answer) if roles.answer else None)
        images = [image if image is not None else listed.pop(0) if listed else None for image in inline]
        if any(image is None for image in images):
            raise BadInput(
                f"its text has {len(images)} places for images, and it has fewer images; correct it"
            )
        if listed:  # Those that have no place go before the first question.
            first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), 0)
            turns[first] = {**turns[first], "content": IMAGE * len(listed) + turns[first]["content"]}
        return Raw((turns, tools), [*listed, *images])

    def clipped(self, sample: Raw, chars: int) -> Raw:
        return Raw(super().clipped(Raw(sample.inputs), chars).inputs, sample.answer)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        """With one token for each image. `finish` puts the image's own tokens in its place."""
        rows = CausalLm().encode(samples, encoder)
        if encoder.seq_len is None:
            return rows
        fitted, side, mark = _fitted(encoder), _side(encoder), str(encoder.processor.image_token)
        rows |= {"text": [], "images": []}
        for sample, ids in zip(samples, rows["input_ids"], strict=True):
            is_cut = len(ids) == encoder.seq_len
            text = encoder.tokenizer.decode(ids) if is_cut else encoder.template.render(*sample.inputs)
            images = sample.answer[: text.count(mark)]
            if sample.answer and mark not in text and not is_cut:
                raise BadInput("the model's chat template has no place for an image; give it one that has")
            if len(images) > fitted.count:
                raise BadInput(
                    f"it has {len(images)} images, and memory was fitted for {fitted.count}; search again with --data"
                )
            rows["text"].append(text)
            rows["images"].append([media.store_image(image, encoder.folder, side) for image in images])
        return rows

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        processor, side, ids = encoder.processor, _side(encoder), tokens.as_ids(stored["input_ids"])
        images = [_within_fit(media.load_image(file, 3, side), encoder) for file in stored["images"]]
        inputs = {"text": [stored["text"]], "images": [images] if images else None}
        made = processor(**inputs, add_special_tokens=False, return_tensors="pt")
        row = {name: np.asarray(value) for name, value in made.items() if name != "attention_mask"}
        row |= {name: row[name][0] for name in ("input_ids", *_TOKEN_TYPES, _CROSS_MASK) if name in row}
        is_image = ids == encoder.tokenizer.convert_tokens_to_ids(str(processor.image_token))
        labels = np.where(is_image, tokens.IGNORED, stored.get("labels", ids))
        return row | {"labels": _moved(labels, ids, row["input_ids"])}


def has_images(examples: Mapping[str, Any]) -> bool:
    """Whether data with these first values of its columns has any."""
    inline: list[object] = []
    for name, value in examples.items():
        if name.lower().partition(".")[0] in IMAGE_COLUMNS and not is_blank(value):
            return True
        _marked(value, inline)
    return any(image is not None for image in inline)


def _fitted(owner: Workload | Encoder) -> Images:
    assert owner.images is not None
    return owner.images


def _length(workload: Workload) -> int:
    images = _fitted(workload)
    return max(workload.seq_len, images.count + 2) + images.count * (images.tokens + images.tags)


def _side(encoder: Encoder) -> int:
    return math.ceil(math.sqrt(_fitted(encoder).max_pixels))


def _marked(value: object, found: list[object]) -> object:
    """A text or a conversation with IMAGE for each image. `found` gets the image, or None for a bare place."""
    if isinstance(value, str) and value.lstrip().startswith("[{") and (turns := spelled_value(value)):
        value = turns
    if isinstance(value, str):
        found += [None] * value.count(_TAG)
        return value.replace(IMAGE, "").replace(_TAG, IMAGE)
    if isinstance(value, list):
        return [_marked(item, found) for item in value]
    if not isinstance(value, Mapping):
        return value
    if value.get("type") not in _IMAGE_PARTS:
        return {key: _marked(item, found) for key, item in value.items()}
    sources = (value.get(key) for key in ("image", "image_url", "url", "path"))
    source = next((source for source in sources if source is not None), None)
    found.append(_decoded(source.get("url", source) if isinstance(source, Mapping) else source))
    return {"type": "text", "text": IMAGE}


def _listed(value: object) -> list[object]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = spelled_value(value) or value
    return [_decoded(item) for item in (value if isinstance(value, list) else [value]) if not is_blank(item)]


def _decoded(source: object) -> object:
    if not isinstance(source, str):
        return source
    if source.startswith(("http://", "https://")):
        raise BadInput(f"the image {source[:80]} is on the web; download it, and give its path")
    if not source.startswith("data:"):
        return source.removeprefix("file://")
    try:
        return base64.b64decode(source.partition(",")[2])
    except ValueError:
        raise BadInput("an image's data: URL is not base64; correct it") from None


def _within_fit(image: Image.Image, encoder: Encoder) -> Image.Image:
    """Scaled down to the most pixels, and further if its shape would still take more than the fit has."""
    fitted, process = _fitted(encoder), encoder.processor.image_processor
    size, width, height = pixels.capped(image.size, fitted.max_pixels), fitted.width, fitted.height
    # A processor rounds the sides, so an image that is just too costly needs only a few pixels less.
    for scaled in (size, pixels.capped(size, 0.85 * size[0] * size[1])):
        image = image if scaled == image.size else image.resize(scaled)
        if scaled == (width, height) or pixels.cost(process([image], return_tensors="pt")) <= fitted.values:
            return image
    text = f"Images whose shape takes more memory than was fitted are padded to {width}×{height}."
    warnings.warn(text, stacklevel=2)
    return ImageOps.pad(image, (width, height))


def _moved(labels: Ids, ids: Ids, expanded: Ids) -> Ids:
    """The labels of `ids`, at the places that those tokens have once the images' tokens are among them."""
    moved = np.full(len(expanded), tokens.IGNORED)
    # Mostly all that is scored comes after the last image, where nothing differs.
    same = tokens.shared_start(ids[::-1], expanded[::-1])
    blocks = [(len(ids) - same, len(expanded) - same, same)]
    if (labels[: len(ids) - same] != tokens.IGNORED).any():
        starts = ids[: len(ids) - same].tolist(), expanded[: len(expanded) - same].tolist()
        blocks += difflib.SequenceMatcher(None, *starts, autojunk=False).get_matching_blocks()
    for old, new, count in blocks:
        moved[new : new + count] = labels[old : old + count]
    return moved


def _joined(parts: Sequence[NDArray[Any]]) -> Tensor:
    """One after another, padded with zeros in the other dimensions as processors do."""
    import torch

    shape = (sum(map(len, parts)), *np.max([part.shape[1:] for part in parts], axis=0).astype(int).tolist())
    if parts[0].size > 1 and not any(parts[0].strides) and all(part is parts[0] for part in parts):
        return torch.from_numpy(np.array(parts[0].flat[0])).expand(shape)  # The worst batch's constant.
    block, start = np.zeros(shape, parts[0].dtype), 0
    for part in parts:
        block[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return torch.from_numpy(block)
