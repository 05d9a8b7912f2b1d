"""What a search changes in a user's own training, as a diff of its settings."""

import shlex

from autofit.result import SearchResult
from autofit.setup import BATCH_ARGUMENTS, Setup


def diff(result: SearchResult) -> list[str]:
    """Under each place where settings are given, a line for each old value and one for each new."""
    changes, own = result.setup or Setup(), result.own_setup or Setup()
    applier = "`autofit run`" if result.workload.command else "`best.trainer()`"
    lines, training = [], dict(changes.training)
    batch = own.merge(training=training)
    if result.by_hand:  # Written into the script, this micro-batch would be another training.
        training = {name: value for name, value in training.items() if name not in BATCH_ARGUMENTS}
    if changes.deepspeed:
        training["deepspeed"] = changes.deepspeed
    adapter = "LoraConfig" if (changes.peft or {}).get("peft_type") == "LORA" else "PeftConfig"
    for place, old, new in (
        ("TrainingArguments", own.training, training),
        ("from_pretrained", own.model, changes.model),
        (adapter, {}, changes.peft or {}),
    ):
        if new:
            lines.append(f"  {place}(")
            lines += [f"-     {name}={old[name]!r}," for name in new if name in old]
            lines += [f"+     {name}={value!r}," for name, value in new.items()]
            lines.append("  )")
    for reason in result.by_hand:
        lines.append(
            f"+ # Micro-batches of {batch.batch_size}, {batch.grad_accum} to a step, which only {applier} can apply:"
        )
        lines.append(f"+ # {reason}.")
    lines += [f"+ export {name}={shlex.quote(value)}" for name, value in changes.env.items()]
    return lines + [
        f"+ # {name}={value}, which only {applier} can apply" for name, value in changes.hooks.items()
    ]
