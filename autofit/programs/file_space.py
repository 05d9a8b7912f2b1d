"""The recipes that a user's config file can say."""

from collections.abc import Callable

from autofit.job import as_flag
from autofit.plugin import Context, Recipe
from autofit.search.recipes import ACCUM, BATCH, distance, recipe_of
from autofit.search.space import Space, UserSettings
from autofit.setup import Setup


class FileSpace(Space):
    def __init__(
        self, context: Context, given: UserSettings, through_file: Callable[[Setup], Setup | None], file: str
    ) -> None:
        """`through_file` gives what the file makes of a Setup that is written to it, if anything. `file` names it."""
        super().__init__(context, given)
        self._held, self._through_file, self._file = given.held, through_file, file
        self._read_back: dict[str, Recipe] = {}

    def whole_setup(self, recipe: Recipe) -> Setup:
        wanted = super().whole_setup(recipe)
        written = self._through_file(wanted)
        return wanted if written is None else self._on_base(written).replace(pads=wanted.pads)

    def code(self, recipe: Recipe) -> list[str]:
        """A recipe is what the file makes of it."""
        return []

    def cost(self, recipe: Recipe) -> int:
        """Of equally fast recipes, the one that changes least in the file wins."""
        return distance(self.own, recipe) + super().cost(recipe)

    def conflict(self, recipe: Recipe) -> str | None:
        if reason := super().conflict(recipe):
            return reason
        written = self._written(recipe) or {}
        lost = [key for key in recipe if written.get(key) != recipe[key]]
        pinned = [key for key in lost if key in self.context.job.pins and key not in self._held]
        return next(
            (f"{as_flag(key, recipe[key])}: {self._file} cannot say that" for key in pinned + lost), None
        )

    def _as_written(self, recipe: Recipe) -> Recipe | None:
        """The file may have no keys for it. None if the pins forbid what it then becomes."""
        written = self._written(recipe)
        is_possible = written is not None and all(
            value in (self.offered if key in self._held else self.allowed)[key]
            for key, value in written.items()
            if key != ACCUM
        )
        return written if written and is_possible and self._written(written) == written else None

    def _written(self, recipe: Recipe) -> Recipe | None:
        written = self._through_file(super().whole_setup({BATCH: self.own.get(BATCH, 1), **recipe}))
        if written is None:
            return None
        if (name := repr(written)) not in self._read_back:
            self._read_back[name] = recipe_of(self._on_base(written), self.context)
        return {key: value if key == ACCUM else self._read_back[name][key] for key, value in recipe.items()}
