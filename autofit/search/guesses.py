"""Guess a recipe's coarse figures from those of others that have some of its options."""

from collections.abc import Sequence

import numpy as np

from autofit.plugin import Recipe
from autofit.predict.coarse_figures import Coarse
from autofit.search.recipes import distance
from autofit.trace.timing import Floats

# An estimate counts this much less in a guess for each choice in which it differs from the best recipe so far.
FALL_OFF = 0.3


def guesses(
    known: Sequence[tuple[Recipe, Coarse]], recipes: Sequence[Recipe], centre: Recipe
) -> list[Coarse]:
    """Each as the sum of its options' own effects, which are fitted most closely around the centre."""
    choices = sorted({choice for recipe, _ in known for choice in recipe.items()}, key=str)

    def features(recipes: Sequence[Recipe]) -> Floats:
        return np.array([[recipe[key] == value for key, value in choices] for recipe in recipes], dtype=float)

    weights = np.array([FALL_OFF ** distance(recipe, centre) for recipe, _ in known])[:, None]
    # An option adds to the memory, and multiplies the time.
    tables = np.array([np.vstack([coarse.table[:-1], np.log(coarse.seconds)]) for _, coarse in known])
    weighted = features([recipe for recipe, _ in known]) * weights
    effects = np.linalg.lstsq(weighted, tables.reshape(len(known), -1) * weights, rcond=1e-9)[0]
    guessed = (features(recipes) @ effects).reshape(len(recipes), *tables.shape[1:])
    guessed[:, -1] = np.exp(guessed[:, -1])
    return list(map(Coarse, guessed))
