"""Images and audio, stored as a path or as a file's bytes and decoded when a batch needs them."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autofit.data.table import shown
from autofit.errors import BadInput, first_line

# Has both keys, and exactly one of them is not empty, so that every row has the same Arrow type.
Stored = Mapping[str, Any]


def store_image(value: Any, folder: Path) -> Stored:
    from PIL import Image

    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        value.convert("RGB").save(buffer, "PNG", compress_level=1)
        value = buffer.getvalue()
    stored = _store(value, folder)
    try:
        Image.open(_source(stored)).close()
    except (OSError, Image.DecompressionBombError) as error:
        raise _unreadable(stored, "an image", error) from None
    return stored


def load_image(stored: Stored, channels: int) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(_source(stored)) as image:
            return ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")
    except OSError as error:
        raise _unreadable(stored, "an image", error) from None


def store_audio(value: Any, folder: Path, rate: int) -> Stored:
    """A bare array is taken to be at the model's sampling rate."""
    import soundfile

    if isinstance(value, Mapping) and value.get("array") is not None:
        value, rate = value["array"], value.get("sampling_rate") or rate
    if isinstance(value, list) or hasattr(value, "shape"):
        samples = np.asarray(value)
        if samples.dtype.kind not in "fi" or samples.ndim not in (1, 2):
            raise BadInput(f"{shown(value)} is not audio; give a path, a file's bytes or an array of samples")
        if samples.dtype.kind == "i" and np.abs(samples).max() > 1:
            samples = samples / 2**15
        if samples.ndim == 2:
            samples = samples.mean(axis=int(np.argmin(samples.shape)))
        buffer = io.BytesIO()
        soundfile.write(buffer, samples.astype(np.float32), int(rate), format="WAV", subtype="FLOAT")
        value = buffer.getvalue()
    return _store(value, folder)


def audio_seconds(stored: Stored) -> float:
    import soundfile

    try:
        return float(soundfile.info(_source(stored)).duration)
    except soundfile.SoundFileError as error:
        raise _unreadable(stored, "WAV, FLAC, OGG or MP3 audio", error) from None


def load_audio(stored: Stored, rate: int, seconds: float) -> NDArray[np.float32]:
    """The start of a clip, in mono at this sampling rate."""
    import soundfile
    import soxr  # type: ignore[import-untyped, unused-ignore]

    try:
        with soundfile.SoundFile(_source(stored)) as file:
            samples = file.read(int(seconds * file.samplerate), dtype="float32", always_2d=True).mean(axis=1)
            if file.samplerate != rate:
                samples = soxr.resample(samples, file.samplerate, rate)
    except soundfile.SoundFileError as error:
        raise _unreadable(stored, "audio", error) from None
    return np.asarray(samples, dtype=np.float32)


def _store(value: Any, folder: Path) -> Stored:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return {"path": "", "bytes": value}
    if not isinstance(value, str | Path):
        raise BadInput(f"{shown(value)} is neither a path nor a file's bytes; check --text-column")
    name = str(value).strip()
    for path in (folder / Path(name).expanduser(), folder / name.replace("\\", "/"), Path(name)):
        if len(name) < 1024 and path.is_file():
            return {"path": str(path.absolute()), "bytes": b""}
    raise BadInput(f"the file {shown(name)} does not exist; paths start from {folder.absolute()}")


def _source(stored: Stored) -> Any:
    return stored["path"] or io.BytesIO(stored["bytes"])


def _unreadable(stored: Stored, kind: str, error: Exception) -> BadInput:
    name = stored["path"] or "the stored file"
    return BadInput(f"{name} cannot be read as {kind} ({first_line(error)}); replace or remove it")
