"""One command line, and the one JSON document that answers it however the command ends."""

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Invocation:
    # The user's own command, which follows --.
    command: list[str] | None = None
    as_json: bool = False
    # It is printed last, since an error may yet add its fields.
    document: dict[str, Any] = field(default_factory=dict)

    def fail(self, message: str, exit_status: int) -> None:
        from autofit.result import SCHEMA

        self.document = {"schema": SCHEMA, "error": message, "exit_status": exit_status} | self.document

    def finish(self) -> None:
        try:
            if self.as_json and self.document:
                print(json.dumps(self.document, indent=2), flush=True)
        except (
            BrokenPipeError
        ):  # The reader has had enough, as `head` does. Python would flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
