"""Whether the libraries that strategies need work in this process."""

from autofit.errors import first_line
from autofit.process.server import import_all

DEEPSPEED = "autofit.devices.deepspeed_support:import_or_hide"


def broken(modules: list[str], device: str | None = None) -> dict[str, str]:
    """The reason for each that does not import, or whose kernels do not run on the device."""
    names = {DEEPSPEED if module == "deepspeed" else module: module for module in modules}
    reasons = {names[name]: reason for name, reason in import_all(list(names)).items()}
    if device and "bitsandbytes" in set(modules) - reasons.keys():
        import bitsandbytes
        import torch

        try:  # It imports even where its compiled library does not load.
            bitsandbytes.functional.quantize_4bit(torch.ones(64, 64, device=device), quant_type="nf4")
        except Exception as error:
            reasons["bitsandbytes"] = f"bitsandbytes cannot quantise here: {first_line(error)}"
    return reasons
