"""The last step of the whole-run check: what was saved loads again, as a user would load it."""

from pathlib import Path

from safetensors import safe_open

from autofit.programs import loading
from autofit.programs.module import build_own
from autofit.programs.run import Run


class DoesNotLoad(RuntimeError):
    pass


def check_loads(run: Run, checkpoint: Path) -> None:
    """On the meta device where it can be, so that a model which only fits partitioned is checked too."""
    workload, setup = run.workload, run.setup
    saved: dict[str, list[int]] = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:  # type: ignore[no-untyped-call, unused-ignore]
            saved |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    if not saved or any(0 in shape for shape in saved.values()):
        raise DoesNotLoad("the saved model has no weights, or empty ones")
    if workload.own is not None:
        wanted = {} if setup.peft else build_own(workload.own).state_dict()
        missing = [name for name, tensor in wanted.items() if saved.get(name) != list(tensor.shape)]
    elif setup.peft is not None:
        import peft

        plain = setup.replace(model={}, hooks={})
        base = loading.skeleton(workload, plain, run.config)
        model = peft.get_peft_model(base, peft.PeftConfig.from_pretrained(str(checkpoint)))
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        missing = [name for name, tensor in wanted.items() if saved.get(name) != list(tensor.shape)]
    else:
        keywords = {"trust_remote_code": workload.trust_remote_code, "output_loading_info": True}
        missing = loading.auto_class(workload).from_pretrained(checkpoint, **keywords)[1]["missing_keys"]
    if missing:
        raise DoesNotLoad(f"the saved model lacks {len(missing)} weights, such as {sorted(missing)[0]}")
