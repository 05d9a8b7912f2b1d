"""Files whose evaluation generates, or whose samples have images."""

import json

import pytest
import tiny_models

import autofit

pytestmark = pytest.mark.slow


def estimate(model, tmp_path, **keys):
    (file := tmp_path / "settings.yaml").write_text(json.dumps(keys))
    return autofit.estimate(model, config=file, gpu="4090")


def test_generation_holds_a_cache_for_every_beam(tmp_path):
    model = tiny_models.save("seq2seq", tmp_path / "t5")
    keys = {"per_device_eval_batch_size": 16, "max_source_length": 64, "max_target_length": 8}
    keys |= {"predict_with_generate": True, "generation_max_length": 64, "metric_for_best_model": "rouge1"}
    one, eight = (
        estimate(model, tmp_path, eval_strategy="epoch", generation_num_beams=beams, **keys)
        for beams in (1, 8)
    )
    config = tiny_models.config("seq2seq")
    # Keys and values, for the 64 tokens read and the 64 written, in fp32.
    beam_bytes = 16 * config.num_decoder_layers * 2 * (64 + 64) * config.num_heads * config.d_kv * 4
    more_bytes = eight.phases["evaluation"].allocated_bytes - one.phases["evaluation"].allocated_bytes
    assert (one.outcome, eight.outcome) == ("fits", "fits")
    assert 7 * beam_bytes <= more_bytes < 4 * 7 * beam_bytes


def test_a_decoder_that_generates_gets_no_verdict_unless_it_never_evaluates(tiny_gpt2, tmp_path):
    keys = {"predict_with_generate": True, "per_device_train_batch_size": 1}
    assert estimate(tiny_gpt2, tmp_path, **keys).fits
    assert estimate(tiny_gpt2, tmp_path, do_eval=True, **keys).outcome == "unsupported"


def test_llamafactory_sizes_images_and_keeps_what_the_frozen_tower_computes(tiny_gpt2, tmp_path):
    model = tiny_models.save("image-text", tmp_path / "llava")
    keys = {"stage": "sft", "finetuning_type": "lora", "cutoff_len": 64, "per_device_train_batch_size": 8}
    images = {"image_max_pixels": 4096, "video_max_pixels": 1024}
    text, pictures = estimate(model, tmp_path, **keys), estimate(model, tmp_path, **keys, **images)
    assert (text.workload.task, pictures.workload.task, pictures.outcome) == (
        "causal-lm",
        "image-text",
        "fits",
    )
    assert pictures.recipe["vision_tower"] == "frozen"
    assert pictures.breakdown["activations"] > text.breakdown["activations"]
    assert estimate(model, tmp_path, **keys, **images, freeze_vision_tower=False).outcome == "unsupported"
    assert estimate(tiny_gpt2, tmp_path, **keys, **images).fits
