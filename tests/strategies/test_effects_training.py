"""Precision, micro-batches, checkpointing, optimizers and attention, on real CPU runs."""

from collections import Counter

import pytest
import strategy_lab as lab
import torch
from strategy_lab import apart
from torch.utils._python_dispatch import TorchDispatchMode


def state_bytes(trainer):
    states = trainer.optimizer.state.values()
    return sum(value.nbytes for state in states for value in state.values() if torch.is_tensor(value))


def layers(trainer):
    return [module for module in trainer.model.modules() if type(module).__name__ == "LlamaDecoderLayer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "precision", "trained", "frozen", "computed"),
    [
        ("full", "fp32", torch.float32, None, torch.float32),
        ("full", "bf16", torch.float32, None, torch.bfloat16),
        ("full", "pure-bf16", torch.bfloat16, None, torch.bfloat16),
        ("lora", "bf16", torch.float32, torch.bfloat16, torch.bfloat16),
        ("lora", "pure-bf16", torch.bfloat16, torch.bfloat16, torch.bfloat16),
        ("head", "bf16", torch.float32, torch.bfloat16, torch.bfloat16),
        ("prompt", "bf16", torch.float32, torch.bfloat16, torch.bfloat16),
    ],
)
@apart
def test_precision_sets_the_types_of_weights_and_arithmetic(method, precision, trained, frozen, computed):
    trainer, seen = lab.plan(method=method, precision=precision).trainer(), set()
    layers(trainer)[0].mlp.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    trainer.train()
    kinds = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert kinds == {(True, trained), (False, frozen)} - {(False, None)}
    assert {state["exp_avg"].dtype for state in trainer.optimizer.state.values()} == {trained}
    assert seen == {computed}


@apart
def test_pure_bf16_converts_inputs_that_are_not_tokens():
    plans = [lab.plan("speech-seq2seq", precision=precision) for precision in ("pure-bf16", "fp32")]
    pure, plain = (lab.losses(plan.trained()) for plan in plans)
    assert pure == pytest.approx(plain, rel=0.02)


@apart
def test_micro_batches_with_accumulation_give_the_whole_batchs_loss_and_gradients():
    plans = [lab.plan(effective_batch=4, batch_size=size) for size in (4, 2, 1)]
    assert [plan.setup.grad_accum for plan in plans] == [1, 2, 4]
    whole, *split = (plan.first_step() for plan in plans)
    torch.testing.assert_close(split, [whole] * 2, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", ["full", "lora"])
@apart
def test_checkpointing_computes_every_layer_or_every_other_layer_twice(method):
    for value, expected in {"off": [1, 1], "partial": [2, 1], "full": [2, 2]}.items():
        trainer, calls = lab.plan(method=method, checkpointing=value).trainer(), Counter()
        for index, layer in enumerate(layers(trainer)):
            layer.mlp.register_forward_pre_hook(lambda *_, index=index, calls=calls: calls.update([index]))
        trainer.train()
        assert list(calls.values()) == expected, value


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora", "qlora", "prompt"])
@apart
def test_checkpointing_changes_no_gradient(method):
    plain, checkpointed = (lab.plan(method=method, checkpointing=way).first_step() for way in ("off", "full"))
    torch.testing.assert_close(checkpointed, plain)


@apart
def test_each_optimizer_keeps_the_state_that_it_promises():
    trainers = {name: lab.plan(optimizer=name).trained() for name in ("adamw", "adamw-8bit", "adafactor")}
    model = trainers["adamw"].model
    weights, embeddings = model.num_parameters(), model.get_input_embeddings().weight.numel()
    assert state_bytes(trainers["adamw"]) == pytest.approx(8 * weights, rel=0.01)
    # Trainer keeps the embeddings' state in 32 bits. Scales and look-up tables come on top.
    ideal = 2 * (weights - embeddings) + 8 * embeddings
    assert ideal <= state_bytes(trainers["adamw-8bit"]) <= 1.15 * ideal
    # One number for each row and each column.
    factored = sum(sum(weight.shape) for weight in model.parameters())
    assert state_bytes(trainers["adafactor"]) == pytest.approx(4 * factored, rel=0.01)


@apart
def test_eager_attention_keeps_a_square_matrix_and_sdpa_gives_the_same_gradients_without_one():
    steps, keeps_squares = {}, {}
    for kernel in ("sdpa", "eager"):
        shapes = set()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, shapes=shapes: shapes.add(tensor.shape[-2:]) or tensor, lambda tensor: tensor
        ):
            steps[kernel] = lab.plan(attention=kernel, seq_len=24).first_step()
        keeps_squares[kernel] = (24, 24) in shapes
    assert keeps_squares == {"sdpa": False, "eager": True}
    torch.testing.assert_close(steps["eager"], steps["sdpa"], rtol=1e-4, atol=1e-6)


class WeightCopies(TorchDispatchMode):
    """Follows the 16-bit copies that autocast makes of weights."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        from torch.multiprocessing.reductions import StorageWeakRef

        result = op(*args, **(kwargs or {}))
        if op.name() == "aten::_to_copy" and isinstance(args[0], torch.nn.Parameter):
            self.copies.append(StorageWeakRef(result.untyped_storage()))
        return result

    def alive(self):
        return sum(not copy.expired() for copy in self.copies)


@pytest.mark.parametrize(("cache", "copies"), [("on", 2 * 7), ("off", 0)])
@apart
def test_without_the_autocast_cache_no_copy_of_a_weight_outlives_its_layer(cache, copies):
    trainer = lab.plan(precision="bf16", checkpointing="full", autocast_cache=cache).trainer(steps=2)
    mode, alive = WeightCopies(), []
    trainer.model.lm_head.register_forward_pre_hook(lambda *_: alive.append(mode.alive()))
    with mode:
        trainer.train()
    assert alive == [copies] * 2
    assert torch.is_autocast_cache_enabled()
