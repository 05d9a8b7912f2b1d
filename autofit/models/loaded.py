"""The caller's side of a transformers model that is given loaded. builtin/loaded.py trains it."""

import copy
from pathlib import Path
from typing import Any

from autofit.errors import BadInput
from autofit.inject import in_place
from autofit.inject.facts import pretrained_in
from autofit.inject.loss_only import base_of
from autofit.process.snapshot import InMemory, Parcel, Snapshot
from autofit.setup import Builder

# On a model that got adapters: the PeftModel around it, which is what trains and saves from then on.
ADAPTED = "autofit_adapted"


class LoadedModel(InMemory):
    def __call__(self, *_: object) -> Any:
        """Without an earlier winner's hooks."""
        model = vars(self.value).get(ADAPTED, self.value)
        in_place.take_back_from_model(model)
        return model

    def pack(self, parcel: Parcel, file: Path) -> None:
        with in_place.for_a_moment(vars(self.value).get(ADAPTED, self.value)):
            parcel.write(self(), file)
        self.for_child = Snapshot(file)


def builder_of_loaded(model: Any) -> Builder:
    base = base_of(model)
    if pretrained_in(base) is not base:
        raise BadInput(
            f"a loaded {type(base).__name__} is no transformers model, so its task is not known; "
            "pass its Trainer, or a function that builds it, with batch="
        )
    places = {str(weight.device) for weight in model.parameters()}
    if len(places) > 1 or "meta" in places or any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise BadInput(
            f"this model's weights are spread out ({', '.join(sorted(places))}); load it on one device"
        )
    config = copy.deepcopy(base.config)
    # Its class tells its task, whatever its checkpoint was saved from.
    kinds = [kind for kind in type(base).__mro__ if kind.__module__.startswith("transformers")]
    config.architectures = [kinds[0].__name__]
    config._attn_implementation = None
    return Builder(LoadedModel(model), None, config=config)
