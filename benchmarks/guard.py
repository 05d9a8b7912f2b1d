"""What the guard costs on ordinary steps, and a batch of twice the card on one and on two virtual cards."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import needs
from checks import Check, at_most, conclude, holds, parser_for
from meter import metered
from on_card import card_variables

from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hooks import loopback, startup

MODEL = """
import os, time, torch, transformers
config = transformers.LlamaConfig(
    hidden_size=1024, intermediate_size=2816, num_hidden_layers=16, num_attention_heads=8, vocab_size=8000,
    max_position_embeddings=2**15, use_cache=False,
)
torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config)
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
def step(length):
    ids = torch.ones(2, length, dtype=torch.long, device="cuda")
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step(); optimizer.zero_grad()
"""
# Only the first rank has the long batch, whose activations take 31 GB.
LONG = """
for length in (1024, 1024, 1024 if os.environ.get("RANK", "0") != "0" else 12288, 1024):
    step(length)
print("ended")
"""
# The two take turns in one process, so that the machine's load is the same for both.
ORDINARY = """
from autofit.inject.guard import guard_training
plain = torch.nn.Module.__call__, torch.autograd.backward
guard = guard_training()
guarded = torch.nn.Module.__call__, torch.autograd.backward
for _ in range(4):
    step(1024)
for turn in range(122):
    torch.nn.Module.__call__, torch.autograd.backward = guarded if turn % 2 else plain
    step(1024)
    start = time.process_time()
    step(1024)
    print(time.process_time() - start)
assert guard.moved_bytes == 0 and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
"""


def main() -> Iterator[Check]:
    only = parser_for(__doc__).parse_args().only
    needs.virtual_gpu()
    for name, gpus in (("one card", 1), ("two cards", 2), ("ordinary steps", 1)):
        if not only.search(name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            env = card_variables(Budget(card=find_card("t4"), gpus=gpus), Path(folder)) | {
                "OMP_NUM_THREADS": "1"
            }
            (script := Path(folder, "train.py")).write_text(MODEL + (ORDINARY if "steps" in name else LONG))
            if "steps" in name:
                seconds = [
                    float(line) for line in metered([sys.executable, script], env, poll_s=0.5).output.split()
                ][2:]
                ratios = [guarded / alone for alone, guarded in zip(seconds[::2], seconds[1::2], strict=True)]
                yield at_most(
                    "the guard's share of an ordinary step's CPU time",
                    statistics.median(ratios) - 1,
                    0.03,
                    ".1%",
                )
                continue
            ranks = ["-m", "torch.distributed.run", "--nproc-per-node=2"] if gpus > 1 else []
            command = [sys.executable, *ranks, script]
            env |= loopback_variables(env, gpus, folder)
            alone = metered(command, env, poll_s=0.5)
            yield holds(f"{name}: alone it runs out of memory", "OutOfMemoryError" in alone.errors)
            guarded = metered(
                [sys.executable, "-m", "autofit", "run", "--guard", "--", *command], env, poll_s=0.5
            )
            print(guarded.errors[-1500:] if guarded.status else "", end="")
            yield holds(f"{name}: under the guard it ends", guarded.output.count("ended") == gpus)


def loopback_variables(env: dict[str, str], gpus: int, folder: str) -> dict[str, str]:
    return startup.environment("autofit.hooks.loopback:install", base=env) | {
        loopback.VARIABLE: f"{gpus} {folder}"
    }


if __name__ == "__main__":
    conclude(main())
