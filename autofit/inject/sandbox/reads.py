"""Note what a command reads, imports, lists or looks for, so that its run can be reused until one of them changes."""

import os
import sys
from contextlib import suppress
from importlib.util import source_from_cache
from types import FrameType
from typing import Any

from autofit.hooks.startup import when_imported, wrap_when_imported
from autofit.inject.batching.own_code import callers, is_own_frame
from autofit.inject.plan import Plan
from autofit.inject.sandbox.overlay import append_name

INPUTS_FILE = "inputs"
# An entry of that file is one of these letters and a path: a file, or a name that was looked for; a folder's
# names; only the modules among them; a question to the Hub, whose downloads are then read as files; and
# something that cannot be followed.
FILE, NAMES, MODULES, HUB, UNSEEN = "f", "n", "m", "h", "?"
# These open data files in compiled code, where no hook sees which.
_UNSEEN_READERS = "av cv2 decord duckdb h5py lmdb netCDF4 nvidia.dali polars tensorstore torchcodec"
_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
# A call passes through these on its way from the code that wants it.
_GO_BETWEENS = ("autofit", "os", "subprocess", "asyncio", "pathlib")


class Reads:
    def __init__(self, plan: Plan) -> None:
        self._file, self._noted = str(plan.folder / INPUTS_FILE), set[str]()
        self.note(sys.executable)
        sys.addaudithook(self._audit)
        for name in _UNSEEN_READERS.split():
            when_imported(name, lambda module: self.note(module.__name__, UNSEEN))
        # Every path that Arrow opens by itself passes through this function.
        wrap_when_imported("pyarrow.util:_stringify_path", self._arrow_path)
        wrap_when_imported("huggingface_hub.hf_file_system:HfFileSystem._open", self._streamed)

    def note(self, path: Any, kind: str = FILE) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        with suppress(OSError):
            folder = "" if kind in (HUB, UNSEEN) else os.getcwd()  # noqa: PTH109
            name = os.path.join(folder, os.fsdecode(path))  # noqa: PTH118
            with suppress(ValueError):
                name = source_from_cache(name) if name.endswith(".pyc") else name
            if kind + name not in self._noted:
                self._noted.add(kind + name)
                append_name(self._file, kind + name)

    def _arrow_path(self, as_text: Any, path: Any) -> Any:
        text = as_text(path)
        self.note(text, UNSEEN if "://" in text or os.path.isdir(text) else FILE)  # noqa: PTH112
        return text

    def _streamed(self, open_file: Any, *args: Any, **kwargs: Any) -> Any:
        self.note("stream", UNSEEN)
        return open_file(*args, **kwargs)

    def _audit(self, event: str, args: Any) -> None:
        if event == "open":
            if not args[2] & (os.O_WRONLY | os.O_RDWR):
                self.note(args[0])
        elif event == "import":  # It has a file only for a compiled module.
            self.note(args[1])
        elif event in ("os.listdir", "os.scandir"):
            finds_modules = "importlib" in _caller().f_globals.get("__name__", "")
            self.note(args[0] or ".", MODULES if finds_modules else NAMES)
        elif event == "socket.connect" and isinstance(args[1], tuple):
            modules = {frame.f_globals.get("__package__") for frame in callers(sys._getframe(), set())}
            self.note("network", HUB if "huggingface_hub" in modules else UNSEEN)
        elif event in _STARTS and args[0] != sys.executable and is_own_frame(_caller()):
            # Libraries start programs to ask about the machine. A script's may fetch or prepare its data.
            self.note("program", UNSEEN)


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return frame
