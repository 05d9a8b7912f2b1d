"""The same lines of torch take the same memory on fake tensors and on the virtual GPU."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from virtual_card import on_card

from autofit.devices.fake import cuda_rules as rules
from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import CARD
from autofit.hardware.cards import find_card
from autofit.trace.allocator import CachingAllocator
from autofit.trace.replay import Replay

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
INSTALLED = tuple(int(part) for part in torch.__version__.split(".")[:2])
SIDE = 16384


def dry_peak(lines, name, version=INSTALLED, system="linux"):
    card = find_card(name)
    recorder = FakeRecorder(card)
    with rules.cuda_rules(card, version, system), recorder.recording():
        output = lines(
            lambda *shape, dtype=FLOAT: torch.empty(shape, dtype=dtype, device=CARD, requires_grad=True),
            "cpu",
        )
        recorder.begin("backward")
        output.backward(torch.empty_like(output))
    replay = Replay(recorder.trace, CachingAllocator(None))
    replay.play(0), replay.play(1)
    return replay.device.peak


def assert_same_peak(lines, name="a100"):
    def run():
        output = lines(
            lambda *shape, dtype=FLOAT: torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True),
            "cuda",
        )
        output.backward(torch.empty_like(output))
        return torch.cuda.max_memory_allocated()

    assert dry_peak(lines, name) == pytest.approx(on_card(run, name), rel=0.01)


def autocast(new, device):
    values, weight = new(SIDE, SIDE, dtype=HALF), new(SIDE, SIDE)
    with torch.autocast(device, HALF):
        hidden = functional.layer_norm(functional.linear(functional.linear(values, weight), weight), [SIDE])
        return torch.addcmul(hidden.half().softmax(-1), values.pow(2), values)


def optimizer_step(kind):
    def lines(new, _):
        weights = [new(SIDE, SIDE) for _ in range(3)]
        sum(weight.sum() for weight in weights).backward()
        kind(weights).step()
        return new(1) * 2

    return lines


LINES = {
    "dropout": lambda new, _: functional.dropout(new(SIDE, SIDE), 0.1),
    "softmax": lambda new, _: new(SIDE, SIDE).softmax(-1),
    "log_softmax": lambda new, _: new(SIDE, SIDE).log_softmax(-1),
    "softmax from fp16": lambda new, _: new(SIDE, SIDE, dtype=HALF).softmax(-1, dtype=FLOAT),
    "softmax from bf16": lambda new, _: new(SIDE, SIDE, dtype=BFLOAT).softmax(-1, dtype=FLOAT),
    "rms_norm": lambda new, _: functional.rms_norm(
        new(SIDE, SIDE, dtype=HALF), [SIDE], new(SIDE, dtype=HALF)
    ),
    "autocast": autocast,
    **{
        kind.__name__: optimizer_step(kind)
        for kind in (torch.optim.AdamW, torch.optim.Adagrad, torch.optim.RMSprop)
    },
}


@pytest.mark.parametrize("name", LINES)
def test_operators(name):
    assert_same_peak(LINES[name])


def attention(dtype, width, key_heads=32, masked=False):
    def lines(new, _):
        query, key, value = (
            new(16, 2001, heads, width, dtype=dtype).transpose(1, 2) for heads in (32, key_heads, key_heads)
        )
        mask = torch.ones(1, 1, 2001, 2001, dtype=torch.bool, device=query.device) if masked else None
        return functional.scaled_dot_product_attention(
            query[:2], key[:2], value[:2], mask, enable_gqa=key_heads < 32
        )

    return lines


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("a100", (BFLOAT, 64)),
        ("a100", (BFLOAT, 64, 8)),
        ("a100", (BFLOAT, 64, 32, True)),
        ("a100", (FLOAT, 64)),
        ("a100", (HALF, 224)),
        ("4090", (HALF, 224)),
        ("t4", (HALF, 64)),
        ("t4", (HALF, 64, 8)),
        ("t4", (BFLOAT, 64)),
        ("t4", (HALF, 20)),
        ("1080ti", (HALF, 20)),
    ],
    ids=str,
)
def test_attention_takes_the_cards_kernel(name, shape):
    assert_same_peak(attention(*shape), name)


def test_older_torch_takes_quadratic_attention_for_grouped_keys_where_there_is_no_flash_kernel():
    grouped = attention(HALF, 64, 8)
    scores_bytes = 2 * 32 * 2001**2 * 4
    for name, system, is_quadratic in (
        ("t4", "linux", True),
        ("4090", "windows", True),
        ("4090", "linux", False),
    ):
        assert (dry_peak(grouped, name, (2, 13), system) > scores_bytes) == is_quadratic


def test_the_rules_end_with_the_dry_run():
    dry_peak(LINES["dropout"], "t4")
    assert functional.dropout(torch.ones(9, requires_grad=True), 0.1).grad_fn.name() == "MulBackward0"
    assert CARD.type == "cpu"


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", rules.LOWER_PRECISION),
        ("FP32", rules.FP32),
        ("FP32_SET_OPT_DTYPE", rules.FP32_RESULT),
        ("PROMOTE", rules.WIDEST),
    ],
)
def test_the_autocast_lists_are_the_installed_headers(macro, ours):
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text()
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
    theirs = {entry.replace(", ", ".") for entry in re.findall(r"_\((.*?)\)", body)}
    # Older releases also list the overloads for named tensors, which no model uses.
    public = {name for name in theirs if not name.startswith("_") and "dimname" not in name.lower()}
    assert set(ours.split()) >= public if torch.__version__ < "2.13" else set(ours.split()) == public
