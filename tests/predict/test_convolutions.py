"""Convolutions, their layouts and TF32, in the dry run and on the virtual GPU."""

import numpy as np
import pytest
import strategy_lab as lab
from strategy_lab import apart
from virtual_card import on_card

from autofit.setup import Setup

VALUES_BYTES = 2 * 32 * 64 * 56 * 56


def convolve(device, channels_last):
    import torch

    layout = torch.channels_last if channels_last else torch.contiguous_format
    layers = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.BatchNorm2d(64)
    net = torch.nn.Sequential(*layers).to(device, torch.float16, memory_format=layout)
    values = torch.empty(32, 64, 56, 56, dtype=torch.float16, device=device, memory_format=layout)
    return net, values


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_virtual_gpu_keeps_the_layout_and_reorders_only_planar_tensors(channels_last):
    def run():
        import torch

        torch.backends.cudnn.enabled = True
        layout = torch.channels_last if channels_last else torch.contiguous_format
        layer = torch.nn.Conv2d(64, 64, 3, padding=1).to("cuda", torch.float16, memory_format=layout)
        values = torch.empty(32, 64, 56, 56, dtype=torch.float16, device="cuda", memory_format=layout)
        output = layer(values)
        peak = torch.cuda.max_memory_allocated()
        torch.nn.functional.batch_norm(output, None, None, training=True).sum().backward()
        return (
            peak,
            output.is_contiguous(memory_format=layout),
            layer.weight.grad.stride() == layer.weight.stride(),
        )

    peak, *keeps_layout = on_card(run, "3090")
    assert keeps_layout == [True, True]
    assert peak == pytest.approx((2 if channels_last else 4) * VALUES_BYTES, rel=0.1)


@pytest.mark.slow
def test_the_compiler_expects_the_layout_that_the_virtual_gpu_gives():
    def run():
        import torch
        from torch._subclasses import FakeTensorMode

        def strides():
            values = torch.empty(2, 8, 16, 16, device="cuda", memory_format=torch.channels_last)
            return torch.nn.functional.conv2d(values, torch.empty(8, 8, 3, 3, device="cuda")).stride()

        with FakeTensorMode():
            expected = strides()
        return expected, strides()

    assert on_card(run) == ((1568, 1, 112, 8),) * 2


@apart
def test_channels_last_is_leaner_and_faster_in_a_dry_run():
    from autofit.devices.fake.device import Fake
    from autofit.trace.replay import predict

    figures, budget = [], lab.card("3090")
    for channels_last in (False, True):
        with Fake(budget) as device:
            device.enter(Setup())
            net, values = convolve(device.name, channels_last)
            device.mark("forward", 0, 0)
            output = net(values)
            device.mark("backward", 0, 0)
            output.backward(output.detach())
        figures.append(predict(device.trace, Setup(), budget).figures)
    planar, last = figures
    assert planar.allocated_bytes - last.allocated_bytes > VALUES_BYTES
    assert last.samples_per_s > 1.2 * planar.samples_per_s


def test_convolutions_take_tf32_unasked_and_products_do_not():
    from autofit.trace.base import Work
    from autofit.trace.timing import Hardware

    def tflops(**training):
        hardware = Hardware.of(lab.card("a100"), Setup(training=training))
        return np.array([hardware.flops(Work(kernel, 4, 1, ())) for kernel in ("matmul", "convolution")])

    assert (tflops() / tflops(tf32=False) > [0.99, 5]).all() and tflops()[0] == tflops(tf32=False)[0]
    assert (tflops(tf32=True) / tflops(tf32=False) > 5).all()


@apart
def test_tf32_is_read_as_torch_is_set():
    import torch

    from autofit.inject.facts import tf32_as_it_is

    assert tf32_as_it_is() == {}
    torch.backends.cudnn.allow_tf32 = False
    assert tf32_as_it_is() == {"tf32": False}
    torch.set_float32_matmul_precision("high")
    assert tf32_as_it_is() == {"tf32": True}
