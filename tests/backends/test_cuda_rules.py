"""Each rule makes CPU fake tensors do what CUDA tensors would."""

import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from autofit.backends.fake import cuda_rules as rules
from autofit.backends.fake.recorder import Recorder
from autofit.backends.fake.tensors import CARD

PASCAL, TURING, AMPERE, ADA = (6, 1), (7, 5), (8, 0), (8, 9)
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


@contextmanager
def card(capability=AMPERE, version=(2, 13), system="linux"):
    recorder = Recorder(on_cuda=True)
    with rules.cuda_rules(capability, version, system), recorder.recording():
        yield recorder


def fake(*shape, dtype=FLOAT):
    return torch.empty(shape, dtype=dtype, device=CARD, requires_grad=True)


def blocks_of(recorder, action):
    """The sizes of the blocks that the action takes, in order."""
    start = len(recorder.trace.sizes)
    action()
    return recorder.trace.sizes[start:]


def test_dropout_keeps_a_byte_for_each_element_and_the_rule_ends_with_the_dry_run():
    with card() as recorder:
        values = fake(10_000)
        assert blocks_of(recorder, lambda: functional.dropout(values, 0.1)) == [40_000, 10_000]
        assert blocks_of(recorder, lambda: functional.dropout(values, 0.0)) == []
    assert functional.dropout(torch.ones(9, requires_grad=True), 0.1).grad_fn.name() == "MulBackward0"


@pytest.mark.parametrize(("dtype", "blocks"), [(HALF, 1), (BFLOAT, 2)])
def test_softmax_to_fp32_copies_bf16_but_not_fp16(dtype, blocks):
    with card() as recorder:
        values = fake(100, 100, dtype=dtype)
        assert blocks_of(recorder, lambda: values.softmax(-1, dtype=FLOAT)) == [40_000] * blocks


def test_softmax_backward_takes_a_second_tensor_and_log_softmax_does_not():
    with card() as recorder:
        values, gradient = fake(100, 100), fake(100, 100)
        for function, blocks in ((torch.softmax, 2), (torch.log_softmax, 1)):
            output = function(values, -1)
            taken = blocks_of(recorder, lambda output=output: torch.autograd.grad(output, values, gradient))
            assert taken == [40_000] * blocks


def test_rms_norm_keeps_one_number_for_each_row():
    with card() as recorder:
        values, weight = fake(5000, 8, dtype=HALF), fake(8, dtype=HALF)
        assert blocks_of(recorder, lambda: functional.rms_norm(values, [8], weight)) == [20_000, 80_000]


def test_a_4_bit_weight_is_dequantised_before_the_output_is_made():
    pytest.importorskip("bitsandbytes")
    with card() as recorder:
        packed, scales = torch.empty(2**15, 1, dtype=torch.uint8, device=CARD), fake(1024).detach()
        values, gemm = fake(100, 128, dtype=HALF).detach(), torch.ops.bitsandbytes.gemm_4bit
        taken = blocks_of(recorder, lambda: gemm(values, packed, [512, 128], scales, 64, "nf4"))
        assert [size for size in taken if size] == [512 * 128 * 2, 100 * 512 * 2]


@pytest.mark.parametrize(
    ("where", "dtype", "width", "key_heads", "masked", "kernel"),
    [
        ((AMPERE,), BFLOAT, 64, 4, False, "Flash"),
        ((AMPERE,), BFLOAT, 64, 2, False, "Flash"),
        ((AMPERE,), BFLOAT, 64, 4, True, "Efficient"),
        ((AMPERE,), FLOAT, 64, 4, False, "Efficient"),
        ((AMPERE,), HALF, 224, 4, False, "Flash"),
        ((ADA,), HALF, 224, 4, False, "Efficient"),
        ((ADA, (2, 13), "windows"), HALF, 64, 4, False, "Efficient"),
        ((TURING,), HALF, 64, 4, False, "Efficient"),
        ((TURING,), BFLOAT, 64, 4, False, None),
        ((TURING,), HALF, 20, 4, False, None),
        ((PASCAL,), HALF, 20, 4, False, "Efficient"),
        ((TURING, (2, 13)), HALF, 64, 2, False, None),
        ((TURING, (2, 14)), HALF, 64, 2, False, "Efficient"),
    ],
)
def test_attention_takes_the_cards_kernel(where, dtype, width, key_heads, masked, kernel):
    length = 2001
    with card(*where) as recorder:
        query, key = fake(1, 4, length, width, dtype=dtype), fake(1, key_heads, length, width, dtype=dtype)
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=CARD) if masked else None
        output = functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=key_heads < 4)
        chosen = re.match("ScaledDotProduct(.*)Attention", output.grad_fn.name())
        output.sum().backward()
        assert (chosen and chosen[1]) == kernel and key.grad.shape == key.shape
        has_scores = max(recorder.trace.sizes) >= 4 * length**2 * 2
        assert has_scores == (kernel is None)


def test_autocast_follows_cudas_lists():
    with card(), torch.autocast("cpu", HALF):
        half, full = fake(100, 100, dtype=HALF), fake(100, 100)
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == HALF
        assert (full @ full).dtype == torch.einsum("ij,jk", full, full).dtype == HALF
        raised = (half.softmax(-1), half.pow(2), half.sum(), functional.layer_norm(half, [100]))
        assert {tensor.dtype for tensor in raised} == {FLOAT}
        assert torch.addcmul(half, half, full).dtype == FLOAT
        assert functional.pad(half[None], (1, 1), "reflect").dtype == HALF  # The CPU alone raises this one.


def test_autocast_casts_a_trainable_weight_once():
    with card() as recorder, torch.autocast("cpu", HALF):
        values, weight = fake(50, 300, dtype=HALF), fake(100, 300)
        taken = blocks_of(recorder, lambda: [functional.linear(values, weight) for _ in range(3)])
        assert taken.count(60_000) == 1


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


@pytest.mark.parametrize(
    "kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad, torch.optim.RMSprop]
)
def test_optimizers_take_all_tensors_at_once(kind):
    with card() as recorder:
        weights = [fake(10_000) for _ in range(3)]
        sum(weight.sum() for weight in weights).backward()
        kind(weights).step()
        assert any(work.kernel == "foreach" for work in recorder.span.work)
