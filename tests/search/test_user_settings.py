"""What recipes make of a user's own settings. No dry run is needed for that."""

import json
from dataclasses import replace

import pytest
from user_files import context, read_files

from autofit.configs import writing
from autofit.configs.data_source import NO_DATA
from autofit.configs.files import FRAMEWORKS
from autofit.errors import BadInput
from autofit.plugin import Option, Strategy
from autofit.programs.user_settings import OwnSettings
from autofit.registry import registry
from autofit.search.recipes import recipe_of
from autofit.search.space import Space
from autofit.setup import Setup

STORED = {"dtype": "bfloat16"}


def space_of(files, *, searches=False, emit=None, **options):
    return OwnSettings(files, STORED, searches, emit).space(context(**options))


def test_every_option_is_recognised_in_the_setup_that_it_writes():
    space = Space(context(effective_batch=8))
    plain = space.plain() | {"batch_size": 2}
    for key, offered in space.offered.items():
        for value in offered.keys() - {"head"}:
            start = plain | {"method": "lora", "precision": "bf16"} if key == "lora_cast" else plain
            if recipe := space.nearest(start, {key: value}):
                assert recipe_of(space.setup(recipe), space.context) == recipe


def test_a_strategy_that_only_sets_a_field_needs_no_code_to_be_recognised(monkeypatch):
    class Noise(Strategy):
        key = "noise"

        def options(self, context):
            return [Option("off"), Option("on")]

        def apply(self, value, recipe, setup, context):
            return setup.merge(training={"neftune_noise_alpha": 5}) if value == "on" else setup

    monkeypatch.setitem(registry().strategies, "noise", Noise())
    assert recipe_of(Setup(training={"neftune_noise_alpha": 5}), context())["noise"] == "on"
    assert recipe_of(Setup(), context())["noise"] == "off"


def test_a_flag_changes_its_own_settings_and_no_others(tmp_path):
    zero = {"stage": 2, "reduce_bucket_size": 777}
    files, _ = read_files(
        tmp_path, {"lora_r": 4, "bf16": True, "learning_rate": 0.5, "deepspeed": {"zero_optimization": zero}}
    )

    def setup(**flags):
        space = space_of(files, batch_size=8, **flags)
        return space.setup(space.plain())

    theirs, quantised, offloaded = setup(), setup(method="qlora"), setup(offload="optimizer")
    assert (quantised.peft, quantised.deepspeed) == (theirs.peft, theirs.deepspeed)
    assert quantised.model["quantization_config"]["load_in_4bit"]
    assert offloaded.zero == zero | {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    assert (setup(zero=0).deepspeed, setup(method="full").peft, setup(lora_rank=64).peft["r"]) == (
        None,
        None,
        64,
    )
    assert quantised.training["learning_rate"] == 0.5
    with pytest.raises(BadInput, match="ZeRO-3 cannot partition"):
        setup(method="qlora", zero=3)


@pytest.mark.parametrize(
    ("theirs", "method", "rate"),
    [
        ({"learning_rate": 2e-5}, "full", 2e-5),
        ({"learning_rate": 2e-5}, "lora", 2e-4),
        ({"learning_rate": 1e-3}, "lora", 1e-3),
        ({"learning_rate": 3e-4, "lora_r": 4}, "full", 5e-5),
        ({"learning_rate": 1e-5, "lora_r": 4}, "full", 1e-5),
        ({"learning_rate": 1e-5, "lora_r": 4}, "qlora", 1e-5),
    ],
)
def test_another_method_brings_its_rate_into_the_file_and_its_deepspeed_config(
    tmp_path, theirs, method, rate
):
    optimizer = {"type": "AdamW", "params": {"lr": theirs["learning_rate"]}}
    files, config = read_files(tmp_path, {**theirs, "bf16": True, "deepspeed": {"optimizer": optimizer}})
    space = space_of(files, searches=True, method=method, batch_size=8)
    setup = space.setup(space.plain())
    edits = writing.edits(files, config, setup, {}, 1)
    copy = json.loads(writing.copies(files, edits, {files.flat[0]: "a"}, tmp_path)["a"])
    assert setup.training["learning_rate"] == rate
    assert copy["learning_rate"] == copy["deepspeed"]["optimizer"]["params"]["lr"] == rate


@pytest.mark.parametrize("setting", [{"metric_for_best_model": "f1"}, {"label_smoothing_factor": 0.1}])
def test_settings_that_read_logits_get_no_recipe_without_them(tmp_path, setting):
    files, _ = read_files(tmp_path, {"learning_rate": 1e-4, **setting})
    assert list(space_of(files, loss="standard,chunked").allowed["loss"]) == ["standard"]
    with pytest.raises(BadInput, match=f"no logits, which your {next(iter(setting))} needs"):
        space_of(files, loss="chunked")


def test_a_batch_whose_samples_affect_each_other_is_split_only_for_a_flag():
    def batches(**options):
        given = context(effective_batch=8, **options)
        return Space(replace(given, model=given.model.replace(keeps_batch="it has a batch norm"))).batches()

    assert (batches(), batches(gpus=2), batches(batch_size=2)) == ([(8, 1)], [(4, 1)], [(2, 4)])


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_search_for_a_framework_keeps_to_what_its_file_says(tmp_path, name):
    space = space_of(None, searches=True, emit=FRAMEWORKS[name], effective_batch=8, zero=0, attention="sdpa")
    grid = [recipe for grid in space.grids().values() for recipe, _ in grid]
    assert {recipe["method"] for recipe in grid} == {"full", "lora", "qlora"}
    assert {recipe["loss"] for recipe in grid} == {"standard"}
    for recipe in grid:
        setup = space.setup(recipe | {"batch_size": 2})
        values = writing.new_values(FRAMEWORKS[name], setup, "some/model", 64)
        (text,) = writing.new_files(FRAMEWORKS[name], values, "a card", None, tmp_path).values()
        assert NO_DATA in text
        files, config = read_files(tmp_path, text)
        assert (files.framework.name, config.unsupported, config.savings, config.seq_len) == (
            name,
            {},
            [],
            64,
        )
        assert recipe_of(config.setup, space.context) == recipe | {"batch_size": 2}
        assert (config.setup.model, config.setup.framework, config.setup.grad_accum) == (
            setup.model,
            setup.framework,
            4,
        )


def test_axolotl_trains_all_weights_in_pure_bf16_and_has_no_chunked_loss():
    space = space_of(None, searches=True, emit=FRAMEWORKS["axolotl"], zero=0)
    assert {recipe["precision"] for recipe, _ in space.grid("full")} == {"fp32", "pure-bf16"}
    with pytest.raises(BadInput, match="--loss chunked: Axolotl's config cannot say that"):
        space_of(None, emit=FRAMEWORKS["axolotl"], loss="chunked").plain()


def test_a_deepspeed_file_with_its_own_batch_follows_the_copy(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4,\n "zero_optimization": {"stage": 2}}'
    )
    text = "stage: sft  # ours\nper_device_train_batch_size: 4\ngradient_accumulation_steps: 2\nbf16: true\ndeepspeed: ds.json\n"
    files, config = read_files(tmp_path, text)
    space = space_of(files, searches=True, effective_batch=8)
    setup = space.setup({**space.own, "batch_size": 1, "offload": "optimizer"})
    names = {files.flat[0]: "a.yaml", files.deepspeed[0]: "ds.json"}
    copies = writing.copies(files, writing.edits(files, config, setup, {}, 1), names, tmp_path / "out")
    changed = text.replace("size: 4", "size: 1").replace("steps: 2", "steps: 8")
    assert copies["a.yaml"] == changed.replace("ds.json", f"{tmp_path}/out/ds.json")
    assert copies["ds.json"] == (
        '{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1,\n'
        ' "zero_optimization": {"offload_optimizer": {"device": "cpu", "pin_memory": false}, "stage": 2}}'
    )
