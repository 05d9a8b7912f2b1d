"""Where the kernel cannot refuse a shell's writes, end the trial before a shell or a file tool would change files."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autofit.inject.plan import Plan

_TOOLS = "rm|rmdir|unlink|shred|mv|cp|rsync|ln|dd|tee|truncate|touch|chmod|chown|tar|unzip|gzip|gunzip"
_CHANGE = re.compile(
    rf"(?<![\w.=-])({_TOOLS})(?![\w./=-])|\bsed\b.* -i|\bfind\b.* -delete|\bgit (clean|reset|checkout|stash|pull)"
    r"|(?<![-=>])>+(?![>=]|&\d|\s*/dev/)"
)
_SHELL = re.compile(r"(ba|da|z|k)?sh")


def why_unsafe(command: Sequence[str]) -> str | None:
    if found := _CHANGE.search(_shell_code(command, set())):
        return (
            f"it would change files from a shell ({found[0].split()[0]}), which a trial can prevent only on "
            "Linux 5.19 or later with Landlock; give the Python command itself, and have it do that in Python"
        )
    return None


def _shell_code(command: Sequence[str], seen: set[str]) -> str:
    """The program's name, a shell's arguments, and the shell scripts that those name."""
    program = Path(command[0]).name
    is_shell = any(_SHELL.fullmatch(Path(word).name) for word in command)
    code = " ".join(command) if is_shell or program in ("sed", "find", "git") else program
    for word in {command[0], *code.split()} - seen:
        seen.add(word)
        with suppress(OSError, ValueError):
            if word.endswith((".sh", ".bash")) or (word.startswith("./") and _starts_a_shell(word)):
                text = re.sub(r"(?m)(^|\s)#.*", "", Path(word).read_text(errors="replace"))
                code += "\n" + _shell_code(["sh", text], seen)
    return code


def _starts_a_shell(file: str) -> bool:
    with Path(file).open("rb") as opened:
        return bool(re.match(rb"#!.*sh\b", opened.readline(200)))


def install(plan: Plan) -> None:
    def audit(event: str, args: Any) -> None:
        if event == "os.system":
            command = ["sh", args[0]]
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            # On Windows the arguments come as one line.
            command = ["sh", args[1]] if isinstance(args[1], str) else args[1]
        else:
            return
        if reason := why_unsafe([os.fsdecode(word) for word in command]):
            plan.refuse(reason)

    sys.addaudithook(audit)
