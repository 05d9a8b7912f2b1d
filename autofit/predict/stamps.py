"""Tells when the files beside a local model have changed, without importing torch."""

from contextlib import suppress
from pathlib import Path

from autofit.source import Source, exists, file_stamp

# Where transformers keeps further chat templates, and sentence-transformers its modules.
_FILES = ("*", "additional_chat_templates/*", "[0-9]*_*/*")


def folders_stamp(source: Source) -> str:
    """Changes with any file of the model's or the adapter's folder, since a tokenizer may read any of them."""
    stamps = []
    for path in map(Path, filter(None, (source.name, source.adapter))):
        if not (path.is_absolute() and exists(path)):
            continue
        folder = path.parent if path.is_file() else path
        for file in sorted(file for pattern in _FILES for file in folder.glob(pattern)):
            with suppress(OSError):  # A link may lead nowhere.
                if file.is_file():
                    stamps.append(file_stamp(file))
    return ";".join(stamps)
