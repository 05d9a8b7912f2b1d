"""Compare recipes with each other, and tell the recipe that a Setup stands for."""

from collections.abc import Iterator

from autofit.plugin import Context, Option, Recipe
from autofit.registry import registry
from autofit.setup import Setup, Value

# The two keys that the search itself knows: it shows each method's best, and scales by the batch size.
METHOD, BATCH, ACCUM = "method", "batch_size", "grad_accum"
RATE = "learning_rate"
# An option that costs less, such as 16-bit arithmetic or the need for a library, leaves what is learned the same.
LOSSY = 10


def recipe_of(setup: Setup, context: Context) -> dict[str, Value]:
    """The choices that a Setup stands for. Each strategy knows its own settings."""
    recipe: dict[str, Value] = {}
    for strategy in registry().strategies.values():
        value = strategy.recognise(setup, recipe, context)
        if value is not None or strategy.key not in recipe:
            recipe[strategy.key] = strategy.options(context)[0].value if value is None else value
    return recipe


def without_logits(setup: Setup, context: Context) -> Iterator[tuple[str, Option]]:
    """The options, each after its key, with which these settings' model would return no logits."""
    own, setup = recipe_of(setup, context), setup.replace(returns_logits=True)
    for strategy in registry().strategies.values():
        for option in strategy.options(context):
            if (
                option.unavailable
                or option.value == own[strategy.key]
                or strategy.conflict(option.value, own)
            ):
                continue
            if not strategy.apply(option.value, own, setup, context).returns_logits:
                yield strategy.key, option


def counts_labels(setup: Setup, context: Context) -> bool:
    """Whether the loss is divided by the labels of the whole step, so that any micro-batch gives one gradient."""
    names = {name for name, strategy in registry().strategies.items() if strategy.key == BATCH}
    model = context.model
    return bool(setup.framework.get("tiled_loss")) or (
        model.from_transformers and not names & model.refusals.keys()
    )


def code_of(setup: Setup) -> list[str]:
    """In words, each part of it that needs code."""
    strategies = registry().strategies
    parts = [(name in strategies and strategies[name].code) or f"the strategy {name}" for name in setup.hooks]
    if setup.expands_segments:
        parts.append("the allocator's expandable segments")
    if setup.shards_while_loading:
        parts.append("loading shard by shard")
    return parts


def distance(first: Recipe, second: Recipe) -> int:
    """In how many choices, the batch apart, two recipes differ."""
    return sum(value != second.get(key) for key, value in first.items() if key not in (BATCH, ACCUM))


def identity(recipe: Recipe) -> tuple[Value, ...]:
    """The same for one recipe at any batch size."""
    return tuple(recipe[key] for key in sorted(recipe) if key not in (BATCH, ACCUM))


def is_same(first: Recipe, second: Recipe) -> bool:
    return all(second.get(key, value) == value for key, value in first.items())
