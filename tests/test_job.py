import pytest

from autofit.errors import BadInput
from autofit.job import literal, make_job, short_name
from autofit.sizes import GIB, parse_size


@pytest.mark.parametrize("text", ["11GB", "11 gb", "11G", "11GiB", "11.0GB", "11264MiB", " 11g "])
def test_sizes_as_people_type_them(text):
    assert parse_size(text, "--vram") == 11 * GIB


@pytest.mark.parametrize("text", ["11", 11, "eleven", "-3GB", "0GB", "11 GBs", "1e3GB", "", True])
def test_other_sizes_are_refused_with_an_example(text):
    with pytest.raises(BadInput, match=r"--vram .*\dGB"):
        parse_size(text, "--vram")


@pytest.mark.parametrize(("given", "share"), [("5%", 0.05), (5, 0.05), (0.1, 0.1), ("0", 0), ("0.5%", 0.005)])
def test_headroom(given, share):
    assert make_job("m", {"headroom": given}).headroom == pytest.approx(share)


def test_pins_in_every_spelling():
    job = make_job(
        "m", {"method": "LoRA, qlora", "checkpointing": False, "zero": [0, 2], "pin": ["pin-memory=on"]}
    )
    assert job.pins == {
        "method": ("lora", "qlora"),
        "checkpointing": ("off",),
        "zero": ("0", "2"),
        "pin_memory": ("on",),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_len": "0"}, "--seq-len '0'"),
        ({"seq_len": True}, "--seq-len True"),
        ({"effective_batch": "many"}, "--effective-batch 'many'"),
        ({"timeout": "soon"}, "90s, 10m or 1h"),
        ({"headroom": "100%"}, "0% to 90%"),
        ({"vrma": "8GB"}, "did you mean 'vram'"),
        ({"set": ["n_layer"]}, "not NAME=VALUE"),
        ({"zero": 2, "pin": {"zero": 3}}, "pinned twice"),
    ],
)
def test_bad_options_name_the_flag(options, message):
    with pytest.raises(BadInput, match=message):
        make_job("m", options)


def test_typed_values():
    typed = ["2048", "1e-5", "true", "gelu", "[1, 2]", "off", "2020-01-01", "None"]
    assert [literal(text) for text in typed] == [2048, 1e-5, True, "gelu", [1, 2], "off", "2020-01-01", None]


@pytest.mark.parametrize("model", ["org/name", "some/name/", "some/name/config.json", "name"])
def test_the_default_folder_is_named_after_the_model(model):
    assert short_name(model) == "name"
