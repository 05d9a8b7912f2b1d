"""The base of the values that only autofit's own environment needs, where pydantic checks what is read."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    """An immutable value that round-trips through JSON."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
