"""Write down speech, with models that take a spectrogram of fixed size, as Whisper does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from autofit.errors import BadInput
from autofit.setup import Workload
from autofit.workload.tasks import tokens
from autofit.workload.tasks.base import Batch, Row, Task


class SpeechSeq2Seq(Task):
    name = "speech-seq2seq"
    auto_class = "AutoModelForSpeechSeq2Seq"
    auto_mapping = "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"
    class_ending = "ForSpeechSeq2Seq"
    has_target = True
    has_length = False
    input_name = "input_features"

    def supports(self, config: Any) -> bool:
        has_fixed_input = hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")
        return has_fixed_input and super().supports(config)

    def sample(self, config: Any, workload: Workload, index: int) -> dict[str, Any]:
        return {
            "input_features": np.random.default_rng(index).random(_spectrogram_shape(config), np.float32),
            "labels": tokens.random_ids(config, _target_len(config, workload), index),
        }

    def collate(self, rows: Sequence[Row], config: Any, workload: Workload) -> Batch:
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
        labels = [_without_start(tokens.required(row, "labels", "label"), config) for row in rows]
        return {
            "input_features": torch.from_numpy(features),
            "labels": tokens.padded(labels, _target_len(config, workload), tokens.IGNORED),
        }


def _spectrogram_shape(config: Any) -> tuple[int, int]:
    # The encoder's convolutions halve the frames.
    return config.num_mel_bins, 2 * config.max_source_positions


def _target_len(config: Any, workload: Workload) -> int:
    return min(workload.target_len or config.max_target_positions, int(config.max_target_positions))


def _without_start(labels: Any, config: Any) -> tokens.Ids:
    """The tokenizer writes the start token, and the model puts it in front again."""
    ids = tokens.as_ids(labels)
    return ids[1:] if len(ids) > 1 and ids[0] == config.decoder_start_token_id else ids
