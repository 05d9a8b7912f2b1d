"""Write a target text from a source text, or from speech."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from autofit.data import columns, media
from autofit.data.columns import ColumnFinder, Roles
from autofit.errors import BadInput
from autofit.library_types import ModelConfig
from autofit.setup import Workload
from autofit.tasks import tokens
from autofit.tasks.base import Columns, Task
from autofit.tasks.encoding import Encoder, Raw, joined
from autofit.tasks.tokens import Batch, Row

# Clips that were cut to the model's window often run a little over.
_SPARE_SECONDS = 0.5


class Seq2Seq(Task):
    name = "seq2seq"
    auto_class = "AutoModelForSeq2SeqLM"
    peft_task = "SEQ_2_SEQ_LM"
    has_target = True

    def supports(self, config: ModelConfig) -> bool:
        # transformers lists some decoder-only audio models under this Auto class too.
        return bool(config.is_encoder_decoder) and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        return {
            "input_ids": tokens.uneven_ids(config, workload, index),
            "labels": tokens.random_ids(config, tokens.target_len(workload), index, 1),
        }

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        batch = tokens.encoder_inputs(rows, config, workload.seq_len, workload.pad_to)
        labels = [tokens.as_ids(tokens.labels_of(row)) for row in rows]
        return {
            **batch,
            "labels": tokens.padded(labels, tokens.target_len(workload), tokens.IGNORED, workload.pad_to),
        }

    def roles(self, finder: ColumnFinder) -> Roles:
        names = finder.chosen or finder.together([("source", "target"), *columns.PROMPT_AND_REPLY])
        if len(names) > 1:
            more = () if finder.chosen else finder.every(columns.DIALOGUE["context"])
            return Roles(tuple(dict.fromkeys([*names[:-1], *more])), names[-1])
        if not names and not finder.named(columns.SOURCE) and not finder.named(columns.TARGET):
            raise finder.error("has no columns named source and target", "pass --text-column SOURCE,TARGET")
        return finder.input_and_answer(columns.SOURCE, columns.TARGET)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        return {
            "input_ids": encoder.inputs([joined(sample.inputs) for sample in samples])["input_ids"],
            "labels": encoder.targets([sample.answer for sample in samples]),
        }


class SpeechSeq2Seq(Task):
    """For models that take a spectrogram of fixed size, as Whisper does."""

    name = "speech-seq2seq"
    auto_class = "AutoModelForSpeechSeq2Seq"
    has_target = True
    has_length = False
    input_name = "input_features"
    processor_class = "AutoProcessor"

    def supports(self, config: ModelConfig) -> bool:
        has_fixed_input = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
        return has_fixed_input and super().supports(config)

    def sample(self, config: ModelConfig, workload: Workload, index: int) -> dict[str, Any]:
        return {
            "input_features": np.random.default_rng(index).random(_spectrogram_shape(config), np.float32),
            "labels": tokens.random_ids(config, _target_len(config, workload), index),
        }

    def collate(self, rows: Sequence[Row], config: ModelConfig, workload: Workload) -> Batch:
        import torch

        bins, frames = _spectrogram_shape(config)
        features = np.zeros((len(rows), bins, frames), dtype=np.float32)
        for block, row in zip(features, rows, strict=True):
            clip = np.asarray(tokens.required(row, "input_features"), np.float32)
            if clip.shape[:-1] not in ((bins,), (1, bins)):
                raise BadInput(
                    f"input_features has the shape {clip.shape}, but the model takes {(bins, frames)}; "
                    "encode the audio with this model's processor"
                )
            block[:, : clip.shape[-1]] = clip.reshape(bins, -1)[:, :frames]
        labels = [_without_start(row, config) for row in rows]
        return {
            "input_features": torch.from_numpy(features),
            "labels": tokens.padded(labels, _target_len(config, workload), tokens.IGNORED, workload.pad_to),
        }

    def target_length(self, row: Row, config: ModelConfig) -> int:
        return super().target_length({"labels": _without_start(row, config)}, config)

    def roles(self, finder: ColumnFinder) -> Roles:
        # --text-column is the transcript here, as the only text that there is.
        if len(finder.chosen) == 1:
            return Roles((finder.input(columns.AUDIO, finder.chosen),), finder.chosen[0])
        return finder.input_and_answer(columns.AUDIO, columns.TRANSCRIPT)

    def encode(self, samples: Sequence[Raw], encoder: Encoder) -> Columns:
        extractor, folder = encoder.processor.feature_extractor, encoder.folder
        clips = [media.store_audio(sample.inputs[0], folder, extractor.sampling_rate) for sample in samples]
        # Cutting the audio would teach the model to write down words that it did not hear.
        if (seconds := max(map(media.audio_seconds, clips))) > extractor.chunk_length + _SPARE_SECONDS:
            raise BadInput(
                f"the clip lasts {seconds:.1f} s, but the model hears {extractor.chunk_length} s; "
                "split the clip and its transcript, or remove it"
            )
        whole = replace(encoder, target_len=None).targets([sample.answer for sample in samples])
        return {"input_features": clips, "labels": whole}

    def finish(self, stored: Row, encoder: Encoder) -> Row:
        extractor = encoder.processor.feature_extractor
        clip = media.load_audio(stored["input_features"], extractor.sampling_rate, extractor.chunk_length)
        features = extractor([clip], sampling_rate=extractor.sampling_rate)["input_features"][0]
        return {**stored, "input_features": features}


def _spectrogram_shape(config: ModelConfig) -> tuple[int, int]:
    # The encoder's convolutions halve the frames.
    return config.num_mel_bins, 2 * config.max_source_positions


def _target_len(config: ModelConfig, workload: Workload) -> int:
    return min(workload.target_len or config.max_target_positions, int(config.max_target_positions))


def _without_start(row: Row, config: ModelConfig) -> tokens.Ids:
    """The tokenizer writes the start token, and the model puts it in front again."""
    ids = tokens.as_ids(tokens.labels_of(row))
    return ids[1:] if len(ids) > 1 and ids[0] == config.decoder_start_token_id else ids
