"""Each layer's MLP, run on a slice of the positions at a time and again in the backward pass."""

import functools
from collections.abc import Mapping
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

# A fixed count keeps memory proportional to the batch, and gives each of ZeRO-3's ranks the same number of calls.
TILES = 8
# Below this length an MLP's activations are small beside the logits, and a search does not try it unasked.
LONG = 8192


class TiledMlp(Strategy):
    key = "mlp"
    order = 73
    code = "the tiled MLP"

    def options(self, context: Context) -> list[Option]:
        return [
            Option("standard"),
            Option(
                "tiled",
                When.LAST_RESORT if context.seq_len >= LONG else When.ON_REQUEST,
                unavailable=context.model.refusals.get(self.name),
                label="tiled MLP",
                # The MLP keeps 19 of a layer's 34 bytes (Korthikanti et al. 2022), and has two thirds of its arithmetic.
                leaves={"activations": 1 - 19 / 34 * (1 - 1 / TILES)},
                slowdown=1 + 2 / 9,
            ),
        ]

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == "tiled" and recipe["kernels"] == "liger":
            return "Liger puts an MLP of its own in its place"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        return setup.merge(hooks={self.name: value}) if value == "tiled" else setup

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        return None if _mlps(model) else "this model's layers have no MLP that is one module"

    def prepare(self, value: Value, model: Any) -> None:
        for mlp in _mlps(model):
            mlp.forward = functools.partial(_in_tiles, mlp.forward)


def _mlps(model: Any) -> list[Any]:
    """Those that treat each position by itself. A router or a convolution looks at several."""
    return [
        module
        for path, module in model.named_modules()
        if path.endswith(".mlp")
        and type(module).__name__.lower().endswith("mlp")
        and not any("expert" in name or weight.dim() > 2 for name, weight in module.named_parameters())
    ]


def _in_tiles(forward: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    from torch.utils.checkpoint import checkpoint

    if len(args) != 1 or kwargs or args[0].dim() != 3:  # Such as one that is given the residual too.
        return forward(*args, **kwargs)
    run = functools.partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    # Each slice's gradient from `tensor_split` would be as large as the whole input.
    length = args[0].shape[1]
    sizes = [length // TILES + (tile < length % TILES) for tile in range(TILES)]
    # bitsandbytes takes no empty input, so a batch with fewer positions than tiles runs its first one again.
    tiles = [
        tile if size else args[0][:, :1] for tile, size in zip(args[0].split(sizes, 1), sizes, strict=True)
    ]
    outputs = list(map(run, tiles))
    return torch.cat([one if size else one[:, :0] for one, size in zip(outputs, sizes, strict=True)], 1)
