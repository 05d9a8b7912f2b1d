"""Linux's figures for a process. This also runs in a user's command, which may have no psutil."""

from contextlib import suppress


def status_bytes(pid: int, field: str, file: str = "status") -> int:
    """From that file of /proc/PID; 0 on other systems."""
    with suppress(OSError), open(f"/proc/{pid}/{file}", "rb") as lines:  # noqa: PTH123
        for line in lines:
            if line.startswith(field.encode() + b":"):
                return int(line.split()[1]) * 1024
    return 0
