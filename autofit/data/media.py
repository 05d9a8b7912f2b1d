"""Images and audio, stored as a path or as a file's bytes and decoded when a batch needs them."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from autofit.data.table import as_bad_input, shown
from autofit.errors import BadInput

Stored = Path | bytes
# Pillow holds four bytes for each, so this many take 8 MB.
_LARGE_PIXELS = 2**21


def store_image(value: object, folder: Path, side: int | None = None) -> Stored:
    """A large image that cannot be decoded at a small size is shrunk now, before the model takes its memory.

    `side` is the least that its shorter side must keep.
    """
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        return _as_png(_reduced(value, side).convert("RGB"))
    stored = _store(value, folder)
    with _opened(stored, side) as image:
        # A progressive JPEG is held whole while it is decoded, at any size.
        scale = (getattr(image, "decoderconfig", ()) or (1,))[0] if image.info.get("progressive") else 1
        is_large = image.width * image.height * scale**2 > _LARGE_PIXELS
        if side is None or not is_large or min(image.size) < side:
            return stored
    return _as_png(load_image(stored, 3, side))


def image_size(value: object, folder: Path) -> tuple[int, int]:
    """The width and the height of the image as it is shown. Only the file's header is read."""
    if isinstance(value, np.ndarray):
        return value.shape[1], value.shape[0]
    if isinstance(value, Image.Image):
        return value.size
    with _opened(_store(value, folder), None) as image:
        is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_turned else (image.width, image.height)


def load_image(stored: Stored, channels: int, side: int | None = None) -> Image.Image:
    with _opened(stored, side) as image:
        return ImageOps.exif_transpose(_reduced(image, side)).convert("L" if channels == 1 else "RGB")


@contextmanager
def _opened(stored: Stored, side: int | None) -> Iterator[Image.Image]:
    with _read_as("an image", stored, OSError, SyntaxError, Image.DecompressionBombError):
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(_source(stored))
        with image:
            if side is not None:
                image.draft(None, (side, side))  # A JPEG decodes at down to an eighth of its size.
            yield image


def _reduced(image: Image.Image, side: int | None) -> Image.Image:
    factor = min(image.size) // side if side else 1
    if factor < 2:
        return image
    return (image if image.mode in ("L", "RGB", "RGBA", "CMYK") else image.convert("RGB")).reduce(factor)


def _as_png(image: Image.Image) -> Stored:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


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

    with _read_as("WAV, FLAC, OGG or MP3 audio", stored, soundfile.SoundFileError):
        return float(soundfile.info(_source(stored)).duration)


def load_audio(stored: Stored, rate: int, seconds: float) -> NDArray[np.float32]:
    """The start of a clip, in mono at this sampling rate."""
    import soundfile
    import soxr  # type: ignore[import-untyped, unused-ignore]

    with _read_as("audio", stored, soundfile.SoundFileError), soundfile.SoundFile(_source(stored)) as file:
        frames = min(int(seconds * file.samplerate), file.frames)
        blocks = file.blocks(2**16, frames=frames, dtype="float32", always_2d=True)
        samples = np.concatenate([np.zeros(0, np.float32), *(block.mean(axis=1) for block in blocks)])
        if file.samplerate != rate:
            samples = soxr.resample(samples, file.samplerate, rate)
    return np.asarray(samples, dtype=np.float32)


def _store(value: object, folder: Path) -> Stored:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | Path):
        raise BadInput(f"{shown(value)} is neither a path nor a file's bytes; check --text-column")
    name = str(value).strip()
    for path in (folder / Path(name).expanduser(), folder / name.replace("\\", "/"), Path(name)):
        if len(name) < 1024 and path.is_file():
            return path.absolute()
    raise BadInput(f"the file {shown(name)} does not exist; paths start from {folder.absolute()}")


def _source(stored: Stored) -> str | io.BytesIO:
    return io.BytesIO(stored) if isinstance(stored, bytes) else str(stored)


def _read_as(kind: str, stored: Stored, *errors: type[Exception]) -> AbstractContextManager[None]:
    name = "the stored file" if isinstance(stored, bytes) else stored
    return as_bad_input(f"{name} cannot be read as {kind}", "replace or remove it", *errors)
