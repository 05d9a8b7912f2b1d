"""An earlier release's result.json or sweep.json as this release would have written it. No other code knows of older exports."""

from contextlib import suppress
from typing import Any

from autofit.errors import BadInput
from autofit.hardware.cards import find_card


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """What is missing is filled in, where its default would be wrong. Damage is left for validation to name."""
    for workload in _objects(stored.get("workload")):
        # The first release scored every token.
        workload["loss_on"] = workload.get("loss_on") or "all"
    if stored.get("setup") and not stored.get("configs"):  # Only the winner's Setup was stored.
        stored.setdefault(
            "rows", [{key: stored[key] for key in ("setup", "by_hand", "notes") if key in stored}]
        )
    for candidate in _objects(*map(stored.get, ("best", "candidates", "trials", "points"))):
        with suppress(TypeError):  # Choices that cost less than 10 leave what is learned the same.
            candidate.setdefault("lossy_cost", candidate.get("cost", 0) // 10 * 10)
        if candidate.get("evidence") == "measured":  # It measured only on real devices.
            on_gpu = any(budget.get("card") for budget in _objects(stored.get("budget")))
            candidate.setdefault("ran_on", "gpu" if on_gpu else "cpu")
    for budget in _objects(stored.get("budget")):
        for card in _objects(budget.get("card")):
            with suppress(BadInput):  # The table lacks the card.
                known = find_card(str(card.get("name")))
                card.setdefault("multiprocessors", known.multiprocessors)
                card.setdefault("nvlink_gbs", known.nvlink_gbs)
    return stored


def _objects(*values: Any) -> list[dict[str, Any]]:
    """The JSON objects among these values, and in the lists among them."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, dict)]
