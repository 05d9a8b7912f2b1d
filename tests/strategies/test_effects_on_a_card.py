"""What a CPU cannot run, by dry runs under CUDA's rules."""

import pytest
import strategy_lab as lab
from strategy_lab import apart

from autofit.result import Candidate
from autofit.sizes import MIB
from autofit.trace.base import Place

LAYERS, WIDTH = 4, 1024
WIDE = lab.LLAMA | {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS}
WIDE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64, "vocab_size": 4000}
T4, A100 = lab.card("t4"), lab.card("a100-80gb")
LENGTH = 2048


def plan(budget=T4, seq_len=LENGTH, **pins):
    return lab.plan(WIDE, budget, seq_len=seq_len, **pins)


def parameters():
    return lab.describe(WIDE, LENGTH).facts.parameters


def kernels(trace):
    return {(work.kernel, work.width) for span in trace.spans for work in span.work}


def training(figures):
    return figures.phases["training"]


@apart
def test_fp16_multiplies_in_16_bits_keeps_fp32_weights_and_is_faster():
    plain, half = plan(precision="fp32"), plan(precision="fp16")
    assert ("matmul", 2) in kernels(half.trace()) - kernels(plain.trace())
    plain, half = plain.figures(), half.figures()
    assert half.breakdown["weights"] == plain.breakdown["weights"]
    assert half.breakdown["activations"] < 0.8 * plain.breakdown["activations"]
    assert half.samples_per_s > 1.5 * plain.samples_per_s


@apart
def test_tf32_is_faster_in_the_same_memory():
    off, on = (plan(A100, tf32=value).figures() for value in ("off", "on"))
    assert on.vram_bytes == off.vram_bytes
    assert on.samples_per_s > 1.5 * off.samples_per_s


@apart
def test_activation_offload_moves_each_layers_input_to_pinned_ram():
    from contextlib import nullcontext
    from unittest import mock

    import torch
    import transformers

    size = 8 * LENGTH * WIDTH * 4
    kept, offloaded = (plan(checkpointing=value, batch_size=8) for value in ("full", "offload"))
    # As in a CUDA build of torch on a machine that has no card.
    cuda = mock.Mock(return_value=torch.device("cuda"))
    with (
        mock.patch("transformers.modeling_utils.get_current_accelerator", cuda, create=True),
        mock.patch("torch.accelerator.current_accelerator", cuda)
        if not hasattr(transformers.PreTrainedModel, "activation_checkpointing_enable")
        else nullcontext(),
    ):
        trace = offloaded.trace()
    pinned = [size for size, place in zip(trace.sizes, trace.places, strict=True) if place == Place.PINNED]
    assert pinned == [size] * LAYERS * 2
    kept, offloaded = kept.figures(), offloaded.figures()
    assert training(offloaded).ram_bytes - training(kept).ram_bytes == pytest.approx(LAYERS * size, rel=0.02)
    saved = kept.breakdown["activations"] - offloaded.breakdown["activations"]
    assert saved == pytest.approx((LAYERS - 1) * size, rel=0.05)
    assert offloaded.samples_per_s < kept.samples_per_s


@apart
def test_flash_attention_runs_its_kernel_and_keeps_no_square_matrix():
    flash, eager = (plan(A100, precision="bf16", attention=kernel) for kernel in ("flash", "eager"))
    assert ("flash", 2) in kernels(flash.trace()) - kernels(eager.trace())
    squares = LAYERS * 16 * LENGTH**2 * 4
    assert eager.figures().allocated_bytes - flash.figures().allocated_bytes > squares


@apart
def test_expandable_segments_reserve_less_for_the_same_tensors():
    default, expandable = (
        plan(allocator=value, batch_size=3).figures() for value in ("default", "expandable")
    )
    assert expandable.allocated_bytes == pytest.approx(default.allocated_bytes, rel=0.02)
    assert expandable.reserved_bytes < default.reserved_bytes


@apart
def test_the_chunked_loss_takes_the_logits_out_of_the_peak():
    model = lab.LLAMA | {"vocab_size": 50_000}
    standard, chunked = (
        lab.plan(model, T4, seq_len=LENGTH, loss=way).figures() for way in ("standard", "chunked")
    )
    assert chunked.breakdown["logits"] == pytest.approx(standard.breakdown["logits"] / 8, rel=0.05)


def offloaded(**pins):
    return plan(seq_len=16, precision="fp16", **{"zero": 3, "offload": "optimizer"} | pins).figures()


@pytest.mark.slow
@apart
def test_pinning_is_faster_and_takes_more_ram():
    off, on = (offloaded(zero=2, pin_memory=value) for value in ("off", "on"))
    assert "pinning" not in off.ram_breakdown
    assert on.ram_bytes > off.ram_bytes + 10 * MIB
    assert on.samples_per_s > off.samples_per_s


@pytest.mark.slow
@apart
def test_partial_offload_moves_the_optimizer_from_ram_to_the_card():
    whole, *parts = (offloaded(offload_percent=percent) for percent in (100, 75, 25))
    assert offloaded(offload_percent=75, pin_memory="on").allocated_bytes == pytest.approx(
        parts[0].allocated_bytes, rel=0.1
    )
    for part, share in zip(parts, (0.25, 0.75), strict=True):
        moved = 12 * parameters() * share
        assert training(whole).ram_bytes - training(part).ram_bytes > 0.8 * moved
        assert 0.8 * moved < part.allocated_bytes - whole.allocated_bytes < 2 * moved


@pytest.mark.slow
@apart
def test_fitted_sub_groups_shrink_the_steps_temporaries():
    fitted, large = (offloaded(offload="none", sub_group=size) for size in ("fitted", "large"))
    assert large.allocated_bytes - fitted.allocated_bytes > 3 * parameters()


@pytest.mark.slow
@apart
def test_offloading_the_weights_and_then_to_nvme_moves_bytes_a_level_further():
    optimizer, both, nvme = (offloaded(offload=value) for value in ("optimizer", "all", "nvme"))
    assert optimizer.allocated_bytes - both.allocated_bytes > 0.5 * parameters()
    assert training(both).ram_bytes - training(nvme).ram_bytes > 8 * parameters()
    assert nvme.samples_per_s < both.samples_per_s


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pins", "outcome", "change"),
    [
        ({}, "gpu_oom", {"allocator": "expandable"}),
        ({"zero": 2, "offload": "optimizer", "pin_memory": "on"}, "host_oom", {"pin_memory": "off"}),
        ({}, "fits", None),
    ],
)
@apart
def test_a_failure_suggests_its_remedy(pins, outcome, change):
    space = lab.space(budget=T4)
    recipe = space.plain() | pins
    assert space.remedies(Candidate(recipe=recipe, outcome=outcome)) == ([recipe | change] if change else [])
