"""What a search changes in a user's own training, as a diff of its settings."""

from autofit.result import SearchResult
from autofit.setup import Setup


def diff(result: SearchResult) -> list[str]:
    """Under each place where settings are given, a line for each old value and one for each new."""
    changes, own = result.setup or Setup(), result.own_setup or Setup()
    lines = []
    for place, old, new in (
        (
            "TrainingArguments",
            own.training,
            {**changes.training, **({"deepspeed": changes.deepspeed} if changes.deepspeed else {})},
        ),
        ("from_pretrained", own.model, changes.model),
        (
            "LoraConfig" if (changes.peft or {}).get("peft_type") == "LORA" else "PeftConfig",
            {},
            changes.peft or {},
        ),
    ):
        if new:
            lines.append(f"  {place}(")
            lines += [f"-     {name}={old[name]!r}," for name in new if name in old]
            lines += [f"+     {name}={value!r}," for name, value in new.items()]
            lines.append("  )")
    lines += [f"+ export {name}={value}" for name, value in changes.env.items()]
    return lines + [
        f"+ # {name}={value}, which only `autofit run` can apply" for name, value in changes.hooks.items()
    ]
