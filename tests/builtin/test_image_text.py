import base64
import json

import pytest
import strategy_lab as lab
import tiny_models
from strategy_lab import apart, settle

from autofit.errors import BadInput

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]


def qwen(folder, *, processor=True):
    """A model whose tokens grow with the image: one for every 8×8 pixels."""
    import transformers

    first = len(tiny_models.VOCABULARY)
    ids = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    text = {**lab.LLAMA, "model_type": "qwen2_vl_text", "bos_token_id": 3, "eos_token_id": 1}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
        **{name: first + at for at, name in enumerate(ids)},
    )
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    if processor:
        tokenizer = tiny_models._tokenizer("$A")
        tokenizer.add_tokens(MARKS, special_tokens=True)
        tokenizer.chat_template = tiny_models.IMAGE_TEMPLATE.replace("MARK", "".join(MARKS[:3]))
        tokenizer.save_pretrained(folder)
        transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64).save_pretrained(folder)
    return folder


def write(folder, rows):
    from PIL import Image

    for name, size in {"small.png": (32, 16), "large.jpg": (128, 64), "tall.png": (40, 400)}.items():
        Image.new("RGB", size, "red").save(folder / name)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def chat(*contents):
    roles = ("user", "assistant") * len(contents)
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


@apart
def test_the_usual_layouts_give_the_same_sample(tmp_path):
    model, asked = qwen(tmp_path / "model"), {"type": "text", "text": "the"}
    url = (
        "data:image/png;base64,"
        + base64.b64encode((write(tmp_path, []).parent / "small.png").read_bytes()).decode()
    )
    llava = [{"from": "human", "value": "<image>\nthe"}, {"from": "gpt", "value": "red cat"}]
    for row in (
        {"image": "small.png", "question": "the", "answer": "red cat"},
        {"file_name": "small.png", "prompt": "the", "caption": "red cat"},
        {"image": "small.png", "conversations": llava},
        {"images": ["small.png"], "messages": chat([{"type": "image"}, asked], "red cat")},
        {"messages": chat([{"type": "image", "image": "small.png"}, asked], "red cat")},
        {"messages": chat([{"type": "image_url", "image_url": {"url": url}}, asked], "red cat")},
    ):
        data = write(tmp_path, [row])
        program = settle(model, data=data).plan.run().trainable
        assert (program.workload.task, program.workload.images.tokens) == ("image-text", 8), row
        (sample,), decode = program.dataset(data), program.processor.tokenizer.decode
        image = " ".join([MARKS[0], *MARKS[1:2] * 8, MARKS[2]])
        assert decode(sample["input_ids"]) == f"user : {image} the [EOS] assistant : red cat [EOS]", row
        assert decode(sample["labels"][sample["labels"] >= 0]) == "red cat [EOS]"
    assert settle(model, data=write(tmp_path, [{"text": "the cat"}])).plan.workload.task == "causal-lm"
    for row, problem in (
        ({"image": "gone.png", "text": "cat"}, r"line 1.*gone\.png"),
        ({"image": "https://example.org/a.png", "text": "cat"}, "download it"),
        ({"images": ["small.png"], "messages": chat("<image><image>", "cat")}, "2 places"),
    ):
        with pytest.raises(BadInput, match=problem):
            settle(model, data=write(tmp_path, [row]))


@pytest.mark.slow
@apart
def test_no_batch_of_the_data_is_larger_than_the_worst_batch(tmp_path):
    model = qwen(tmp_path / "model")
    rows = [
        {"images": ["large.jpg", "small.png"], "messages": chat("<image> the", "red", "<image>", "blue dog")},
        {"images": ["tall.png"], "messages": chat("the", "cat")},
        {"images": [], "messages": chat("the", "fish")},
    ]
    data = write(tmp_path, rows)
    images = settle(model, data=data).plan.workload.images
    assert (images.count, images.tokens) == (2, 250)
    run = settle(model, data=data, max_pixels="32x64", seq_len=None, batch_size=3).plan.run()
    assert run.trainable.workload.images.tokens <= 36
    larger = settle(model, data=data, max_pixels="256x256").plan.workload.images
    assert larger.width * larger.height > 0.99 * 256 * 256
    samples, decode = list(run.trainable.dataset(data)), run.trainable.processor.tokenizer.decode
    assert decode(samples[0]["labels"][samples[0]["labels"] >= 0]) == "red [EOS] blue dog [EOS]"
    real, worst = run.trainable.collate(samples, None), run.trainable.worst_batch(3)
    assert real.keys() == worst.keys() and all(real[name].numel() <= worst[name].numel() for name in real)
    trainer = run.trainer(
        train_dataset=data, max_steps=4, learning_rate=0.01, logging_steps=1, output_dir=tmp_path
    )
    trainer.train()
    assert lab.losses(trainer)[-1] < lab.losses(trainer)[0]
    with pytest.raises(BadInput, match="2 images, and memory was fitted for 1"):
        settle(model, max_pixels=1024, seq_len=64).plan.run().trainable.dataset(data)


@pytest.mark.slow
@apart
def test_a_config_alone_is_sized_as_its_processor_would_size_it(tmp_path):
    whole, bare = (settle(qwen(tmp_path / str(has), processor=has), max_pixels=4096) for has in (True, False))
    assert whole.plan.workload.images == bare.plan.workload.images
    assert 64 <= bare.plan.workload.images.tokens <= 72 and "the model has no processor" in bare.notes
    assert "text alone" in settle(tmp_path / "False", task="causal-lm").notes
    with pytest.raises(BadInput, match="--max-pixels is for image-text"):
        settle(tmp_path / "False", task="causal-lm", max_pixels=4096)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["full", "lora"])
@apart
def test_the_vision_tower_is_frozen_unless_it_is_asked_to_train(method, tmp_path):
    model, allocated = qwen(tmp_path), {}
    for tower in ("frozen", "trained"):
        options = {"method": method, "vision_tower": tower, "max_pixels": 16384}
        allocated[tower] = lab.forked(settle(model, lab.card("t4"), **options).plan.figures).allocated_bytes
        weights = settle(model, **options).plan.run().model().named_parameters()
        trains = {"visual" in name for name, weight in weights if weight.requires_grad}
        assert trains == {False, tower == "trained"}
    assert allocated["frozen"] < allocated["trained"]
