"""All that follows from an operator's shapes and devices. It is worked out once, so that a call costs little."""

from dataclasses import dataclass

import torch

from autofit.devices.fake import unknowns
from autofit.devices.fake.shapes import META, Output, ShapePlan, make_plan
from autofit.devices.fake.tensors import is_on_card
from autofit.hardware.cards import Card
from autofit.nested import Args, Keywords, Operator
from autofit.trace.base import Place, Work

aten = torch.ops.aten

COPIES = (aten.copy_.default, aten._to_copy.default)
STATE_MAKERS = (aten.zeros_like.default, aten.zeros.default)


@dataclass(frozen=True, slots=True)
class Route:
    # Where the results are.
    place: Place
    # None where the shapes do not tell the result.
    plan: ShapePlan | None = None
    is_meta: bool = False
    # None where it depends on the phase, or on whether a tensor is pinned.
    work: tuple[Work, ...] | None = None
    # Whether it makes one result, and nothing else.
    is_plain: bool = False
    takes_workspace: bool = False


def route_of(
    op: Operator, args: Args, kwargs: Keywords, tensors: list[torch.Tensor], card: Card | None
) -> Route:
    device, sides = kwargs.get("device"), set(map(is_on_card, tensors))
    if device == META if device else any(getattr(arg, "is_meta", False) for arg in args[:2]):
        return Route(Place.HOST, is_meta=True)
    on_card = device.index == 1 if device else True in sides
    is_pinned = kwargs.get("pin_memory") or (kwargs.get("non_blocking") and True in sides)
    place = Place.DEVICE if on_card else Place.PINNED if is_pinned else Place.HOST
    if op in unknowns.BY_VALUE or op is aten.resize_.default:
        return Route(place)
    try:
        plan = make_plan(op, args, kwargs, card)
    except Exception as error:
        if unknowns.needs_values(error):
            return Route(place)
        raise
    crosses_the_bus = op in COPIES and len({on_card, *sides}) > 1
    is_special = crosses_the_bus or op in unknowns.FINDS_FAULTS or any(plan.scratch)
    is_counted = not (crosses_the_bus or op in STATE_MAKERS)
    return Route(
        place,
        plan,
        work=tuple(done_at(work, place, card) for work in plan.work) if is_counted else None,
        is_plain=isinstance(plan.result, Output) and not is_special,
        takes_workspace=bool(on_card and plan.work and plan.work[-1].kernel == "matmul"),
    )


def done_at(work: Work, place: Place, card: Card | None) -> Work:
    return work._replace(kernel="host") if card and place != Place.DEVICE else work
