"""What each strategy does to the real allocator on the virtual GPU, and that the dry run says the same."""

import json
from contextlib import closing

import pytest
import virtual_card
from jobs import resolved_job

from autofit.process.deadline import Deadline
from autofit.trial.launchers import ForkLauncher
from autofit.trial.run import Trial
from autofit.trial.runner import Runner

pytestmark = pytest.mark.slow

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 16000,
    "hidden_size": 1024,
}
CONFIG |= {
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
}
LENGTH, BATCH = 512, 2
JOB = {"device": "virtual", "gpu": "4090", "seq_len": LENGTH, "precision": "bf16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    virtual_card.require()
    folder = tmp_path_factory.mktemp("llama")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def with_and_without(model, change, training=None, gpus=1, batch=BATCH, **pins):
    """The strategy on the virtual GPU, and the dry run of the recipe without it."""
    job = resolved_job(model, **JOB, gpus=gpus, batch_size=batch, effective_batch=batch * gpus, pin=pins)
    plain = job.space.plain()
    recipe = plain | change
    without, predicted = job.estimator.predict([plain, recipe])
    figures = job.estimator.expected(recipe)
    setup = job.space.setup(recipe).merge(training=training or {})
    with closing(Runner(ForkLauncher(job.target, Deadline()), 900)) as runner:
        tried = runner.trial(
            Trial(job.space.blank(recipe), job.workload, setup, job.target, figures)
        ).candidate
    assert tried.fits, tried.reason
    if predicted.breakdown:
        assert predicted.allocated_bytes == pytest.approx(tried.allocated_bytes, rel=0.02)
        assert predicted.reserved_bytes > 0.97 * tried.reserved_bytes
    return tried, without, predicted


def test_fsdp_leaves_each_card_its_share(model):
    sharded, plain, _ = with_and_without(model, {"fsdp": "shard"}, gpus=4)
    assert plain.allocated_bytes - sharded.allocated_bytes > 0.7 * plain.state_bytes


def test_fsdp_moves_4_bit_weights_to_ram(model):
    offloaded, plain, _ = with_and_without(model, {"fsdp": "offload"}, method="qlora", loss="chunked")
    assert offloaded.phases["save"].allocated_bytes < plain.phases["save"].allocated_bytes - 4096 * 1024 * 3


def test_liger_holds_no_logits_and_fewer_activations(model):
    pytest.importorskip("triton")
    fused, plain, _ = with_and_without(model, {"kernels": "liger"}, method="lora")
    assert plain.allocated_bytes - fused.allocated_bytes > 0.9 * plain.breakdown["logits"]


def test_a_paged_optimizer_keeps_its_state_outside_the_allocator(model):
    paged, plain, _ = with_and_without(model, {"optimizer": "paged-adamw-8bit"})
    assert plain.allocated_bytes - paged.allocated_bytes > 0.98 * plain.breakdown["optimizer"]


@pytest.mark.parametrize(("key", "mask_bytes"), [("repeat_kv", 0), ("packing", 2 * LENGTH**2)])
def test_repeated_keys_and_a_packed_batchs_mask_are_counted(model, key, mask_bytes):
    """At a micro-batch of 1. A padded batch has both already."""
    tried, plain, _ = with_and_without(model, {key: "on"}, batch=1, method="lora")
    repeated_bytes = 2 * 2 * LENGTH * (16 - 2) * 64
    expected = CONFIG["num_hidden_layers"] * (repeated_bytes + mask_bytes)
    assert tried.allocated_bytes - plain.allocated_bytes == pytest.approx(expected, rel=0.25)


def test_compiled_layers_keep_fewer_activations_and_only_a_trial_can_tell(model):
    # The compiler's choice of what to keep, without the minutes that Inductor's kernels take to compile.
    backend = {"torch_compile_backend": "aot_eager"}
    compiled, plain, predicted = with_and_without(model, {"compile": "on"}, backend, method="lora")
    assert predicted.outcome == "unsupported"
    assert compiled.allocated_bytes < plain.allocated_bytes - plain.breakdown["activations"] / 10
    assert compiled.compile_s > 0 and compiled.ram_bytes > plain.ram_bytes
    assert compiled.samples_per_s == pytest.approx(plain.samples_per_s)
