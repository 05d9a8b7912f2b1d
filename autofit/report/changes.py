"""What a search changes in a user's own training, as a diff of its settings."""

import json
import shlex

from autofit.inject.arguments import is_wrapped
from autofit.phrases import shell_word
from autofit.result import SearchResult
from autofit.setup import BATCH_ARGUMENTS, Setup


def diff(result: SearchResult) -> list[str]:
    """Under each place where settings are given, a line for each old value and one for each new."""
    changes, own = result.setup or Setup(), result.own_setup or Setup()
    if changes.script:
        return _of_a_loop(changes)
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


def needs_an_edit(result: SearchResult) -> bool:
    """Whether a wrapper starts its loop, and passes it an option that the command's own words lack."""
    setup, command = result.setup or Setup(), result.workload.command
    words = {word.partition("=")[0] for word in command}
    lacks_one = any(option.rstrip("=") not in words for option in setup.arguments)
    return lacks_one and is_wrapped(command, setup.script)


def _of_a_loop(changes: Setup) -> list[str]:
    lines = [
        f"+ {name}{'' if name.endswith('=') else ' '}{text}".rstrip()
        for name, text in changes.arguments.items()
    ]
    for file, values in changes.files.items():
        lines += [
            f"+ {key}: {json.dumps(value)}  # In a copy of {shell_word(file)}."
            for key, value in values.items()
        ]
    lines += [f"+ export {name}={shlex.quote(value)}" for name, value in changes.env.items()]
    return lines + [f"+ # From inside: {name}={value}." for name, value in changes.hooks.items()]
