"""Fake tensors and the recorder, with one test for each private hook of torch's that they rest on."""

import gc

import psutil
import pytest
import torch

from autofit.devices.fake.recorder import FakeRecorder
from autofit.devices.fake.tensors import CARD, fake_storage, is_known, is_on_card, view_of
from autofit.devices.fake.unknowns import NeedsValues
from autofit.hardware.cards import find_card
from autofit.sizes import GIB, MIB
from autofit.trace.base import Place

T4 = find_card("t4")


@pytest.fixture
def recorder():
    recorder = FakeRecorder(T4)
    with recorder.recording():
        yield recorder


def fake(*shape, **options):
    return torch.empty(shape, device=CARD, **options)


def since(recorder, start):
    """Sizes in the order of events: positive at a birth, and negative at a death."""
    sizes = recorder.trace.sizes
    return [sizes[event] if event >= 0 else -sizes[~event] for event in recorder.trace.events[start:]]


def test_a_storage_on_a_foreign_pointer_has_a_size_and_a_plain_tensor_keeps_the_cards_index():
    tensor = view_of(fake_storage(4096 * GIB, True), torch.float32, (2**20, 2**20), (2**20, 1))
    assert type(tensor) is torch.Tensor and tensor.untyped_storage().nbytes() == 4096 * GIB
    assert tensor.device == tensor.t()[3:].device == CARD and not is_known(tensor)


def test_a_storage_dies_with_its_last_view_and_needs_no_collector(recorder):
    gc.disable()
    try:
        view = fake(1000, 10)[5:].t()
        assert since(recorder, 0) == [40000]
        del view
        assert since(recorder, 0) == [40000, -40000]
    finally:
        gc.enable()


def test_common_views_skip_the_mode_only_while_it_records():
    class Spy(FakeRecorder):
        def __torch_dispatch__(self, op, *args, **kwargs):
            seen.append(op)
            return super().__torch_dispatch__(op, *args, **kwargs)

    seen, tensor = [], torch.zeros(2, 3)
    with Spy(T4).recording():
        tensor.t()
    assert not seen
    with Spy(T4):
        tensor.t()
    assert seen == [torch.ops.aten.t.default]


def test_the_dynamo_guard_can_be_declined():
    assert "_should_skip_dynamo" in vars(FakeRecorder.__base__)
    assert not hasattr(FakeRecorder.__torch_dispatch__, "__wrapped__")


def test_ids_and_masks_keep_their_values_until_an_unknown_is_written(recorder):
    ids = torch.arange(6).to(CARD)
    assert is_on_card(ids) and (ids > 3).sum().item() == 2
    ids.copy_(fake(6, 10_000).argmax(1))
    assert not is_known(ids)
    assert recorder.trace.places[:2] == [Place.HOST, Place.DEVICE]


def test_autograd_sums_gradients_in_place(recorder):
    """It rests on the name of the function that starts the engine."""
    weight = fake(10_000, requires_grad=True)
    middle = weight * 2
    loss = (middle * 3).sum() + (middle * 4).sum()
    recorder.begin("backward")
    start = len(recorder.trace.events)
    loss.backward()
    # Two gradients of `middle` and one of `weight`. Their sum takes no block.
    assert since(recorder, start).count(40000) == 3


def test_cublas_keeps_a_workspace_for_each_thread(recorder):
    weight = fake(100, 100, requires_grad=True)
    loss = (weight @ weight @ weight).sum()
    recorder.begin("backward")
    loss.backward()
    assert [size for size in since(recorder, 0) if abs(size) > MIB] == [8320 * 1024] * 2


def test_unknown_values_read_as_a_healthy_run(recorder):
    values = fake(100, 100)
    assert values.norm().item() == 1 and values.isnan().sum() == 0
    torch.distributions.Categorical(logits=values, validate_args=True)


def test_a_router_spreads_tokens_evenly(recorder):
    assert fake(4000, 8).topk(2).indices.flatten().bincount().tolist() == [1000] * 8


def test_huge_tensors_and_masks_take_no_memory(recorder):
    before = psutil.Process().memory_info().rss
    values = torch.ones(2**17, 2**17, device=CARD)
    mask = values > 0
    held = [values[mask], values.masked_select(mask), mask.nonzero(), mask.long().cumsum(0), values.cpu()]
    assert [tensor.shape[0] for tensor in held[:3]] == [2**34] * 3
    assert psutil.Process().memory_info().rss - before < 200 * MIB
    with pytest.raises(NeedsValues, match="131072"):
        values.unique()


def test_a_failure_after_a_guessed_shape_says_so():
    with pytest.raises(NeedsValues, match=r"guess at the size of aten\.index"), FakeRecorder(T4).recording():
        values = fake(10_000)
        values[values > 0].view(5_000)


def test_wrong_shapes_fail_as_they_would_for_real(recorder):
    with pytest.raises(RuntimeError):
        fake(100, 200) @ fake(100, 200)


def test_a_fill_that_overflows_fails_as_it_would_for_real(recorder):
    scores = fake(100, 200).bfloat16()
    assert scores.masked_fill(scores > 0, -torch.inf).shape == scores.shape
    with pytest.raises(RuntimeError, match="overflow"):
        scores.masked_fill(scores > 0, torch.finfo(torch.float32).min)
