"""A user's own settings are sized as their libraries run them, and the output names what is wasted."""

import json

import model_configs
import pytest
import yaml

from autofit.api import calls
from autofit.api.call import Call
from autofit.search.program import Progress

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return model_configs.write("deep", tmp_path_factory.mktemp("models"))


def sized(model, **options):
    """An estimate, without the dry runs for its advice."""
    call = Call.of(model, {"gpu": "4090", **options}, takes=("config",))
    with calls.opened(call, Progress(), searches=False) as program:
        resolved = program.settle(call.job)
        (candidate,) = resolved.estimator.predict([resolved.space.plain()])
        return candidate, " ".join(resolved.space.diagnoses(candidate))


def test_deepspeeds_copy_on_the_card_is_counted_and_named_for_a_users_file(deep, tmp_path):
    zero = {
        "stage": 2,
        "reduce_bucket_size": 1e5,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    }
    config = {"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    (file := tmp_path / "ds.json").write_text(json.dumps(config))
    (own, causes), (lean, none) = (
        sized(deep, seq_len=16, set={"vocab_size": 1000}, **options)
        for options in ({"config": file}, {"zero": 2, "offload": "optimizer", "precision": "bf16"})
    )
    assert own.phases["load"].allocated_bytes > 1.5 * lean.phases["load"].allocated_bytes
    assert own.peak_phase == "load" and "DeepSpeed copies the weights" in causes and not none


def test_checkpointing_on_an_8_bit_base_is_made_reentrant(deep, tmp_path):
    settings = {
        "load_in_8bit": True,
        "bf16": True,
        "gradient_checkpointing": True,
        "lora_r": 8,
        "max_seq_length": 1024,
    }
    (file := tmp_path / "lora.yaml").write_text(yaml.safe_dump(settings | {"per_device_train_batch_size": 8}))
    own, causes = sized(deep, config=file, loss="chunked")
    mended, _ = sized(deep, config=file, loss="chunked", checkpointing="full")
    assert own.recipe["checkpointing"] == "non-reentrant" and "use_reentrant: true" in causes
    assert mended.breakdown["activations"] < 0.6 * own.breakdown["activations"]
    assert mended.samples_per_s == pytest.approx(own.samples_per_s, rel=0.1)


@pytest.mark.parametrize(("card", "length"), [("h100", 128), ("a100", 20)])
def test_lengths_are_rounded_up_where_cudnn_keeps_a_graph_for_each(deep, card, length):
    from jobs import resolved_job

    from autofit.builtin.base import trainable_of

    trainable = trainable_of(resolved_job(deep, gpu=card, seq_len=200).workload)
    short, long = (trainable.collate([{"input_ids": [5] * count}], None) for count in (20, 300))
    assert (short["input_ids"].shape[1], long["input_ids"].shape[1]) == (length, 200)
    assert (short["labels"] != -100).sum() == 20
