"""The memory that the caller's own process holds, as a notebook does once it has loaded or trained a model.

It is of three kinds. What the call was given is in every figure, so it counts as free. What an earlier training
holds counts as free too, since the next one takes its place. Anything else stays, and is named.
The first two make way for a trial, in files. torch is imported late, since a caller may not have it.
"""

import gc
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from autofit.devices.meter import uuid_of
from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.hardware.cards import card_for
from autofit.hardware.machine import Gpu, Machine, probe
from autofit.hardware.nvml import name_process, read_use
from autofit.hardware.resolve import Target
from autofit.hooks.upstream import lookup
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer, on_disk
from autofit.process.snapshot import SMALL_BYTES, InMemory, Parcel, Storage, Storages, bytes_of, store
from autofit.result import Candidate
from autofit.setup import Builder
from autofit.sizes import GIB, MIB, format_size
from autofit.trial.launchers import Launcher
from autofit.trial.run import Run, Trial
from autofit.trial.runner import Runner

# Less than this share of a card is well inside the headroom, and is not worth a word.
_NEGLIGIBLE = 0.01
# The largest CUDA context in published runs.
_MOST_CONTEXT_BYTES = int(1.4 * GIB)
# What torch and transformers take in a process. It is PROCESS_BYTES of predict/dry_run.py, which imports them.
_LIBRARIES_BYTES = 500 * MIB
# A Trainer's optimizer's state is this deep in it. A longer list than this is data, and is not looked into.
_DEPTH, _LONGEST = 3, 2000
# The allocator's cap before a training of autofit's set its own, by card.
_own_caps: dict[int, float] = {}


def notebook() -> Any:
    """IPython's shell, where this process is a notebook's kernel."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


def _has_started_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def _tensors_of(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    import torch

    kind, inside = type(value), list[Any]()
    if issubclass(kind, torch.Tensor):
        yield from (value, value.grad) if value.is_leaf and value.grad is not None else (value,)
        inside, depth = [getattr(value, "quant_state", None)], _DEPTH  # The scales of a 4-bit weight.
    elif issubclass(kind, torch.nn.Module):
        inside, depth = [*value.parameters(), *value.buffers()], 1
    elif issubclass(kind, torch.optim.Optimizer):
        inside, depth = [*(group["params"] for group in value.param_groups), *value.state.values()], 2
    elif depth and issubclass(kind, dict | list | tuple) and len(value) <= _LONGEST:
        inside = list(value.values() if issubclass(kind, dict) else value)
    elif depth and not issubclass(kind, ModuleType | type | FunctionType):
        with suppress(AttributeError):  # Past any __getattr__, which may do anything.
            inside = list(object.__getattribute__(value, "__dict__").values())
    for item in inside:
        yield from _tensors_of(item, depth - 1)


def _storages_of(values: Iterable[Any]) -> Storages:
    from autofit.nested import plain_tensors

    tensors = plain_tensors([tensor for value in values for tensor in _tensors_of(value)])
    return {storage._cdata: storage for tensor in tensors if (storage := tensor.untyped_storage()).nbytes()}


def _objects(*kinds: type) -> list[Any]:
    return [one for one in gc.get_objects() if issubclass(type(one), kinds)]


def _of_any_training() -> Storages:
    import torch

    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", InMemory)
    found = _objects(trainer, InMemory, torch.optim.Optimizer, torch.nn.Module)
    return _storages_of(
        one for one in found if not isinstance(one, torch.nn.Module) or "autofit_fit" in vars(one)
    )


def _on(device: str, storages: Storages) -> Storages:
    """Those whose memory can be freed. A file that is mapped takes none."""
    return {key: one for key, one in storages.items() if str(one.device) == device and one.resizable()}


def _size(storages: Storages) -> int:
    return sum(storage.nbytes() for storage in storages.values())


def _large(storages: Storages) -> Storages:
    return {key: one for key, one in storages.items() if one.nbytes() > SMALL_BYTES}


def _free_what_is_unused() -> None:
    import torch

    # After an error, a notebook keeps its frames, and with them all that the failed cell had made.
    traceback.clear_frames(getattr(sys, "last_traceback", None))
    gc.collect()
    if _has_started_cuda():
        torch._C._cuda_clearCublasWorkspaces()  # Each would keep a whole segment of the cache.
        torch.cuda.empty_cache()
        for index, fraction in _own_caps.items():
            torch.cuda.set_per_process_memory_fraction(fraction, index)
    _own_caps.clear()


def _how_to_free(device: str, wanted: Any) -> str:
    """The statements that would free the storages of which `wanted` is true."""
    names = [
        name
        for name, value in list(vars(sys.modules["__main__"]).items())
        if any(map(wanted, _large(_on(device, _storages_of([value])))))
    ]
    own = [name for name in names if not name.startswith("_") and name != "Out"]
    steps = [f"`del {', '.join(own)}`"] if own else []
    # IPython keeps what a cell has shown.
    return " and ".join([*steps, "`%reset -f out`"] if "Out" in names else steps) or "deleting those tensors"


class Caller:
    """For the length of one call. With `frees_all`, whatever the caller holds on a card counts as free."""

    def __init__(self, builder: Builder | None, stack: ExitStack, *, frees_all: bool = False) -> None:
        self._builder, self._stack, self._frees_all = builder, stack, frees_all
        self._object = builder.build if builder and isinstance(builder.build, InMemory) else None
        self._who = "this notebook" if notebook() else "this process"
        self.holds_tensors = bool(
            self._object or _has_started_cuda() or (notebook() and "torch" in sys.modules)
        )
        # What the call was given; of that, what is pickled again for each child; and what earlier trainings hold.
        self._given, self._pickled, self._earlier = Storages(), Storages(), Storages()
        self._parcel: Parcel | None = None
        self._has_made_way = False
        # After `make_room`: what stays on the card beside the training.
        self.staying_bytes = 0
        if self.holds_tensors:
            _free_what_is_unused()
            self._given = _storages_of([self._object.value] if self._object else [])
            self._earlier = _storages_of(_objects(sys.modules["torch"].Tensor)) if frees_all else {}
            self._earlier = {key: one for key, one in self._earlier.items() if one.device.type == "cuda"}
            self._earlier |= _of_any_training()

    @cached_property
    def _folder(self) -> Path:
        """That of a helper process, which removes it even if the caller is killed."""
        return self._stack.enter_context(closing(ForkServer({}, [], Deadline()))).folder

    def pack(self, data: Any) -> None:
        """Make the user's object ready for child processes, and learn which tensors those get."""
        if self._object is not None:
            self._parcel = Parcel(self._folder)
            self._object.pack(self._parcel, self._folder / "object")
            self._parcel.store(weights=False)
            self._given = self._parcel.storages
            if len({one.device for one in self._given.values() if one.device.type == "cuda"}) > 1:
                raise BadInput("this model is spread over several cards; load it on one, or on the CPU")
        if self.holds_tensors:
            (others := Parcel(Path())).write((self._builder, data), Path(os.devnull))
            self._pickled = others.storages
            self._given = self._given | self._pickled

    def machine(self) -> Machine:
        """With what the caller holds, and the training would not add to, counted as free."""
        machine = probe()
        if not self.holds_tensors:
            return machine
        import torch

        in_ram = _on("cpu", self._given | self._earlier)
        own_bytes = _size(in_ram) + _LIBRARIES_BYTES
        machine = machine.replace(
            ram_free_bytes=min(machine.ram_free_bytes + own_bytes, machine.ram_total_bytes),
            ram_kept_bytes=own_bytes - _size(self._movable("cpu")),
        )
        used = range(torch.cuda.device_count()) if _has_started_cuda() else ()
        indexes = {
            uuid_of(index): index for index in used if lookup("torch._C:_cuda_hasPrimaryContext")(index)
        }
        gpus = [self._card(gpu, indexes[gpu.uuid]) if gpu.uuid in indexes else gpu for gpu in machine.gpus]
        return machine.replace(gpus=tuple(gpus))

    def _card(self, gpu: Gpu, index: int) -> Gpu:
        import torch

        device, reserved_bytes = f"cuda:{index}", torch.cuda.memory_reserved(index)
        free, notes = _on(device, self._given | self._earlier), []
        staying_bytes = torch.cuda.memory_stats(index).get("requested_bytes.all.current", 0) - _size(free)
        if staying_bytes < _NEGLIGIBLE * gpu.total_bytes:
            staying_bytes = 0
        held_bytes, name = _held_on(gpu, reserved_bytes)
        users = [user for user in gpu.other_users if user != name]
        if staying_bytes:
            how = _how_to_free(device, lambda key: key not in free)
            users.insert(0, f"{self._who} ({format_size(staying_bytes)}, freed by {how})")
        earlier = {key: one for key, one in free.items() if key not in self._given}
        if _size(earlier) >= _NEGLIGIBLE * gpu.total_bytes:
            holds = f"{self._who.capitalize()} holds {format_size(_size(earlier))} of VRAM"
            how = _how_to_free(device, earlier.__contains__)
            notes.append(
                f"{holds}, and nothing fits beside that. The figures count it as free, so free it by {how} before you train."
                if self._frees_all
                else f"{holds} from an earlier training, which counts as free. It is freed by {how}, "
                "or moved off the card when the next training needs the room."
            )
        return gpu.replace(
            free_bytes=min(gpu.free_bytes + held_bytes - staying_bytes, gpu.total_bytes),
            callers_bytes=staying_bytes,
            kept_bytes=held_bytes - reserved_bytes + _size(free) - _size(self._movable(device)),
            other_users=tuple(users),
            notes=tuple(notes),
            is_callers=index == torch.cuda.current_device(),
        )

    def _movable(self, device: str) -> Storages:
        found = _large(_on(device, self._given | self._earlier))
        return {key: one for key, one in found.items() if key not in self._pickled and not one.is_pinned()}

    def runner(self, launcher: Launcher, time_limit_s: float) -> Runner:
        return self._stack.enter_context(closing(_RunnerOfCaller(self, launcher, time_limit_s)))

    def make_way(self, *, on_card: bool) -> None:
        """For trials that compute: until the call ends, the caller's large tensors are in files only."""
        if self._has_made_way or not self.holds_tensors:
            return
        import torch

        self._has_made_way = True
        if self._parcel is not None:
            self._parcel.store(weights=True)
        devices = {str(one.device) for one in (self._given | self._earlier).values()}
        away: list[tuple[Storage, Any]] = []
        # Also when the helper's folder has gone, since the files stay mapped.
        self._stack.callback(_bring_back, away)
        for device in devices if on_card else {"cpu"}:
            for storage in self._movable(device).values():
                away.append((storage, store(storage, self._folder)))
                storage.resize_(0)
        if _has_started_cuda():
            torch.cuda.empty_cache()

    def make_room(self, best: Candidate, budget: Budget, parts: Iterable[Any]) -> Machine:
        """Before a training in this process, which takes the place of the earlier ones where it needs their memory."""
        machine = self.machine()
        if not self.holds_tensors:
            return machine
        import torch

        self._given |= _storages_of(parts)
        sides = [("cpu", best.ram_bytes, machine.ram_free_bytes)]
        if on_card := budget.on_gpu and _has_started_cuda():
            index = torch.cuda.current_device()
            sides += [
                (f"cuda:{index}", best.vram_bytes, gpu.free_bytes)
                for gpu in machine.gpus
                if gpu.uuid == uuid_of(index)
            ]
        for device, needed_bytes, free_bytes in sides:
            earlier = {
                key: one for key, one in _large(_on(device, self._earlier)).items() if key not in self._given
            }
            if earlier and (needed_bytes or 0) > (free_bytes - _size(earlier)) * (1 - budget.headroom):
                where = "RAM" if device == "cpu" else "the card"
                text = f"{format_size(_size(earlier))} of an earlier training were moved from {where} to a file, to make room."
                with tempfile.TemporaryDirectory(dir=on_disk(), ignore_cleanup_errors=True) as folder:
                    _leave_on_cpu({key: store(one, Path(folder)) for key, one in earlier.items()})
                warnings.warn(f"{text} Its model still works, on the CPU.", stacklevel=5)
        given_bytes = _size(_on(sides[-1][0], self._given))
        self._earlier = earlier = Storages()
        if on_card:
            torch.cuda.empty_cache()
            self.staying_bytes = max(torch.cuda.memory_allocated() - given_bytes, 0)
        return machine


def room_to_train(
    builder: Builder | None, best: Candidate, budget: Budget, parts: Iterable[Any] = ()
) -> tuple[Machine, int | None]:
    """Make room for a training in this process, which uses `parts`.

    Returns the machine, and the cap with what stays on the card.
    """
    caller = Caller(builder, ExitStack())
    machine = caller.make_room(best, budget, parts)
    if budget.on_gpu and machine.gpus:
        cuda = sys.modules["torch"].cuda if _has_started_cuda() else None
        _own_caps[cuda.current_device() if cuda else 0] = (
            cuda.get_per_process_memory_fraction() if cuda else 1.0
        )
    return machine, budget.vram_bytes and budget.vram_bytes + caller.staying_bytes


class _RunnerOfCaller(Runner):
    """The caller makes way only once a run starts, which it need not where earlier runs answer."""

    def __init__(self, caller: Caller, launcher: Launcher, time_limit_s: float) -> None:
        super().__init__(launcher, time_limit_s)
        self._caller = caller

    def _make_way(self, target: Target) -> None:
        if not target.virtual:
            self._caller.make_way(on_card=target.budget.on_gpu)

    def trial(self, trial: Trial) -> Run:
        self._make_way(trial.target)
        return super().trial(trial)

    def whole_run(self, trial: Trial, export: Path | None = None) -> Run:
        self._make_way(trial.target)
        return super().whole_run(trial, export)


def _held_on(gpu: Gpu, reserved_bytes: int) -> tuple[int, str | None]:
    """What this process holds on the card, with its context, and its name among the card's users."""
    listed = next((use.bytes_by_pid for use in read_use([gpu.uuid])), {})
    # In a container NVML lists it under the host's id, or not at all.
    alike = [pid for pid, size in listed.items() if 0 < size - reserved_bytes <= _MOST_CONTEXT_BYTES]
    pid = os.getpid() if os.getpid() in listed else min(alike, key=listed.__getitem__, default=None)
    if pid is not None and listed[pid]:
        return listed[pid], name_process(pid, listed[pid])
    return min(reserved_bytes + card_for(gpu)[0].context_bytes, gpu.total_bytes - gpu.free_bytes), None


def _bring_back(away: list[tuple[Storage, Any]]) -> None:
    """The user's weights are at stake, so neither Ctrl-C nor a card that has filled up ends this."""
    import torch

    stranded, interrupt = {}, None
    while away:
        try:
            storage, content = away[0]
            try:
                bytes_of(storage.resize_(len(content))).copy_(content)
            except torch.OutOfMemoryError:
                stranded[storage._cdata] = content
            del away[0]
        except KeyboardInterrupt as error:
            interrupt = error
    if stranded:
        _leave_on_cpu(stranded)
        text = "Another process took the card during the search, so some of your tensors are now on the CPU."
        warnings.warn(text, stacklevel=2)
    if interrupt is not None:
        raise interrupt


def _leave_on_cpu(contents: Mapping[int, Any]) -> None:
    """Point every tensor of these storages to their files' bytes."""
    import torch

    for tensor in _objects(torch.Tensor):
        with suppress(RuntimeError):  # It has no storage.
            if (content := contents.get(tensor.untyped_storage()._cdata)) is not None:
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = content.new_empty(0, dtype=tensor.dtype).set_(
                    content.untyped_storage(), *layout
                )
