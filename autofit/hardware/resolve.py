"""From the flags and this machine to a Budget, and to whether it can be measured here."""

from collections.abc import Sequence
from dataclasses import dataclass

from autofit.errors import AutofitError, BadInput
from autofit.hardware.budget import Budget
from autofit.hardware.cards import Card, all_cards, card_for, find_card, is_model, typical_card
from autofit.hardware.constants import as_measured
from autofit.hardware.link import Link, assumed_link, parse_link, read_link
from autofit.hardware.machine import Gpu, Machine
from autofit.job import Job
from autofit.sizes import format_size

# People type the size on the box, which is up to this much above what can be used.
BOX_TOLERANCE = 1.12


@dataclass(frozen=True)
class Target:
    budget: Budget
    notes: tuple[str, ...] = ()
    # The cards that trials run on.
    gpus: tuple[Gpu, ...] = ()
    virtual: bool = False

    @property
    def takes_trials(self) -> bool:
        return self.virtual or self.budget.here

    @property
    def device_words(self) -> str:
        return "a virtual GPU" if self.virtual else "the GPU" if self.budget.on_gpu else "the CPU"


def freest(machine: Machine, count: int, model: str | None = None) -> tuple[Gpu, ...]:
    """The cards with the most free memory, those of the given model and the caller's own first."""

    def order(gpu: Gpu) -> tuple[bool, bool, int]:
        return model not in (None, card_for(gpu)[0].name), not gpu.is_callers, -gpu.free_bytes

    return tuple(sorted(machine.gpus, key=order)[:count])


def resolve(job: Job, machine: Machine, *, runs_trials: bool) -> Target:
    has_card = job.names_a_card or bool(machine.gpus)
    if job.device == "cpu" and job.names_a_card:
        raise BadInput("--device cpu has no VRAM; drop --vram and --gpu, or drop --device cpu")
    if job.device == "cuda" and not has_card:
        problem = "--device cuda, but no NVIDIA GPU is here; add --gpu NAME to predict for one"
        raise AutofitError("\n".join([problem, *machine.dropped_gpus]))
    virtual = job.device == "virtual"
    if virtual and not has_card:
        raise BadInput(
            "--device virtual needs a card to stand for; name one, as in --gpu 4090 or --vram 24GB"
        )
    named = find_card(job.gpu, job.vram_bytes) if job.gpu else None
    suitable = tuple(gpu for gpu in freest(machine, len(machine.gpus)) if _is_meant(gpu, job, named))
    notes = [] if job.device == "cpu" else list(machine.dropped_gpus)
    gpus: tuple[Gpu, ...] = ()
    if job.device == "cpu" or not has_card:
        budget = _this_machine(job, machine, gpus, runs_trials, notes)
    elif len(suitable) >= job.gpus and job.nodes == 1 and not virtual:
        gpus = suitable[: job.gpus]
        budget = _this_machine(job, machine, gpus, runs_trials, notes)
    else:
        card = named
        if suitable:
            own = as_measured(card_for(suitable[0])[0], machine)
            card = (named or own).replace(measured=own.measured, context_bytes=own.context_bytes)
        budget = _other_machine(job, machine, card, notes)
    budget = budget.replace(gpus=job.gpus, nodes=job.nodes, headroom=job.headroom)
    if budget.unified_memory:
        budget = _one_budget(budget)
        notes.append(f"{budget.gpu} has unified memory, so VRAM and RAM must fit together.")
    budget = budget.replace(link=_link(job, budget.card, gpus, notes))
    if budget.on_gpu and budget.nodes > 1:
        notes.append("The speed of the network between the machines is assumed.")
    return Target(budget, tuple(notes), gpus, virtual)


def _link(job: Job, card: Card | None, gpus: tuple[Gpu, ...], notes: list[str]) -> Link | None:
    if card is None and job.link is not None:
        raise BadInput(
            "--link is between cards, and this run is on the CPU; drop it, or name a card with --gpu"
        )
    named = parse_link(job.link, card) if card and job.link is not None else None
    if card is None or job.gpus == 1:
        notes += ["--link has no effect with one card in a machine."] if named else []
        return None
    link = named or (read_link(gpus) if gpus else None) or assumed_link(card)
    notes.append(link.note())
    return link


def _one_budget(budget: Budget) -> Budget:
    """With unified memory --ram is the budget of both, and --vram caps the GPU's part of it."""
    assert budget.card is not None and budget.vram_bytes is not None
    if budget.gpus > 1:
        raise BadInput(
            f"a machine has only one {budget.gpu}; use --nodes {budget.world_size} in place of --gpus"
        )
    whole_bytes = budget.card.memory_bytes
    ram_bytes = whole_bytes if budget.ram_bytes is None else min(budget.ram_bytes, whole_bytes)
    return budget.replace(ram_bytes=ram_bytes, vram_bytes=min(budget.vram_bytes, ram_bytes))


def _is_meant(gpu: Gpu, job: Job, named: Card | None) -> bool:
    if job.vram_bytes is not None and job.vram_bytes > gpu.total_bytes * BOX_TOLERANCE:
        return False
    return named is None or is_model(gpu, named)


def _asked(size_bytes: int | None, share: float | None, whole_bytes: int) -> int | None:
    """A budget that was given as a size or as a share of the whole."""
    return size_bytes or (None if share is None else max(int(share * whole_bytes), 1))


def _other_machine(job: Job, machine: Machine, card: Card | None, notes: list[str]) -> Budget:
    if card is None:
        if job.vram_bytes is None:
            raise BadInput(
                "--vram is a share, and there is no card here to take it of; "
                "name one with --gpu, or give a size such as --vram 11GB"
            )
        card = typical_card(job.vram_bytes)
        can = "what all cards of its size can do"
        if not card.has_bf16 and any(all("bf16" in word for word in words) for words in job.pins.values()):
            card, can = _with_bf16(card), "bf16, which older cards of its size lack"
        notes.append(f"No --gpu given: assuming {card.name}, with {can}.")
    vram_bytes = _asked(job.vram_bytes, job.vram_share, card.memory_bytes) or card.memory_bytes
    if vram_bytes > max(card.memory_bytes * BOX_TOLERANCE, card.box_gb * 2**30):
        raise BadInput(
            f"--vram {format_size(vram_bytes)} is more than {card.name} has "
            f"({format_size(card.memory_bytes)}); lower it, or name another card"
        )
    if vram_bytes > card.memory_bytes:
        vram_bytes = card.memory_bytes
        which = card.name if job.gpu else "every card of that size"
        notes.append(f"--vram is lowered to the {format_size(vram_bytes)} that {which} can use.")
    whole_ram_bytes = card.memory_bytes if card.unified_memory else machine.ram_total_bytes
    ram_bytes = _asked(job.ram_bytes, job.ram_share, whole_ram_bytes)
    if ram_bytes and not (job.ram_bytes or card.unified_memory):
        notes.append(f"--ram is a share of this machine's {format_size(whole_ram_bytes)}.")
    if ram_bytes and card.unified_memory and ram_bytes > whole_ram_bytes:
        notes.append(f"--ram is lowered to the {format_size(whole_ram_bytes)} that {card.name} can use.")
    return Budget(card=card, gpu=card.name, vram_bytes=vram_bytes, ram_bytes=ram_bytes)


def _with_bf16(typical: Card) -> Card:
    """The nearest in size of the cards that have it."""
    able = (
        card
        for card in all_cards()
        if card.has_bf16 and card.box_gb >= typical.box_gb and not card.unified_memory
    )
    card = min(
        able, key=lambda card: (card.box_gb, card.name != typical.name, card.capability, -card.half_tflops)
    )
    return card.replace(memory_bytes=min(card.memory_bytes, typical.memory_bytes))


def _this_machine(job: Job, machine: Machine, gpus: Sequence[Gpu], trials: bool, notes: list[str]) -> Budget:
    def usable(
        flag: str, size_bytes: int | None, share: float | None, total: int, free: int, kept: int
    ) -> int:
        if trials:  # What the caller keeps meanwhile has to lie within the headroom.
            free = min(free, int((free - kept) / (1 - job.headroom)))
        if (asked := _asked(size_bytes, share, total)) is None:
            return free
        if trials and here and asked > free:
            notes.append(f"{flag} is lowered to the {format_size(free)} that is free here.")
            return free
        if total < asked <= total * BOX_TOLERANCE:
            notes.append(f"{flag} is lowered to the {format_size(total)} that this machine can use.")
            return total
        return asked

    here = job.nodes == 1
    budget = Budget(here=here, cores=machine.cores, cpu_bf16=machine.cpu_bf16, system=machine.system)
    total, free = machine.ram_total_bytes, machine.ram_free_bytes
    ram_bytes = usable("--ram", job.ram_bytes, job.ram_share, total, free, machine.ram_kept_bytes)
    budget = budget.replace(ram_bytes=ram_bytes)
    if not gpus:
        return budget
    card, known = card_for(min(gpus, key=lambda gpu: gpu.capability))
    card = as_measured(card, machine)
    if not (known or card.measured.half_tflops):
        notes.append(f"{card.name} is not in the table of cards, so predicted speeds are rough.")
    notes += [f"{gpu.name} is also used by {', '.join(gpu.other_users)}." for gpu in gpus if gpu.other_users]
    total, free = min(gpu.total_bytes for gpu in gpus), min(gpu.free_bytes for gpu in gpus)
    notes += [note for gpu in gpus for note in gpu.notes]
    kept = max(gpu.kept_bytes for gpu in gpus)
    vram_bytes = usable("--vram", job.vram_bytes, job.vram_share, total, free, kept)
    return budget.replace(card=card, gpu=card.name, vram_bytes=vram_bytes)
