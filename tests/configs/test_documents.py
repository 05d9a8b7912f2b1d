from contextlib import nullcontext

import pytest

from autofit.configs.documents import MAX_BYTES, read_document
from autofit.errors import BadInput

EXPECTED = {"lr": 1e-4, "zero": {"bucket": 2e8, "on": True}, "name": "a // b, }é"}
JSON = '{\n\t"lr": 1e-4,\n\t"zero": {"bucket": 2e8, "on": true},\n\t"name": "a // b, }é"\n}\n'
YAML = "lr: 1e-4\nzero:\n  bucket: 2e8\n  on: true\nname: a // b, }é\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(tmp_path / name, "--job")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(("text", "name"), [(JSON, "a.json"), (YAML, "a.yml"), (JSON, "a.yaml"), (YAML, "a")])
def test_encodings_and_line_ends(read, text, name, encoding):
    with (
        nullcontext() if encoding.startswith("utf-8") else pytest.warns(match="is not UTF-8, and is read as")
    ):
        assert read(text.replace("\n", "\r\n").encode(encoding), name) == EXPECTED


def test_a_config_is_decoded_as_data_is(read):
    with pytest.warns(match="read as cp1251"):
        assert read("run_name: первая попытка".encode("cp1251"), "a.yaml") == {"run_name": "первая попытка"}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("// it's mine\n" + JSON.replace("1e-4,", '1e-4, /* "x" */ # more'), "a.json"),
        (JSON.replace("true", "true,").replace('é"', 'é", // last'), "a.json"),
        (repr(EXPECTED), "a.json"),
        (f"```json\n{JSON}```\n", "a.json"),
        (JSON.replace('"lr"', "lr"), "a.json"),
        (JSON.replace("1e-4,", '1e-4, "lr": 0.0001,'), "a.json"),
        (YAML.replace("  ", "\t").replace("lr: ", "lr:\t"), "a.yaml"),
        (YAML.replace("  ", "\xa0\xa0"), "a.yaml"),
        (f"---\n{YAML}lr: 0.0001\n---\n", "a.yaml"),
    ],
)
def test_as_people_type_them(read, text, name):
    assert read(text, name) == EXPECTED


def test_yaml_numbers_mean_what_they_look_like(read):
    text = "a: 010\nb: 1:30\nc: 2024-13-01\nd: '1e-4'\ne: 1_024\nf: 1.5E3\n7: 0x10\ng: 08"
    expected = {"a": 10, "b": "1:30", "c": "2024-13-01", "d": "1e-4", "e": 1024, "f": 1500.0, "7": 16, "g": 8}
    assert read(text) == expected


def test_tabs_under_one_key_and_spaces_under_another(read):
    assert read("a:\n\tb: 1\nc:\n  - 2\n") == {"a": {"b": 1}, "c": [2]}


def test_yaml_anchors_and_merges(read):
    assert read("a: &a {x: 1, y: 2}\nb:\n  <<: *a\n  x: 3\n")["b"] == {"x": 3, "y": 2}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('{"a": {"b": 1},\n"b": 1,\n"b": 2}', "a.json", "line 3: b is given twice"),
        ("a: 1\nb: 2\na: 3\n", "a.yaml", "line 3: a is given twice"),
        ('/*\n*/ {"a": 1\n"b": 2}', "a.json", "line 3: not valid JSON"),
        ("a: 1\nb: [1\n", "a.yaml", "not valid YAML .* from line 2"),
        ("a:\n  b: 1\n\tc: 2\n", "a.yaml", "line 3: .* tab"),
        ("a: 1\n---\nb: 2\n", "a.yaml", "line 3: a second document"),
        ("a: {{ batch }}", "a.yaml", "line 1: .*placeholder"),
        ("a: !!python/name:os.getcwd ''", "a.yaml", "line 1: not valid YAML"),
        ("a: &a [*a]", "a.yaml", "no alias may hold itself"),
        pytest.param(BOMB, "a.yaml", "more than 100,000 values", id="aliases"),
        pytest.param("[" * 100_000, "a.json", "the limit is 100 levels", id="deep"),
        pytest.param("a: " + "[" * 100_000, "a.yaml", "the limit is 100 levels", id="deep-yaml"),
        pytest.param(
            '{"a":' * 101 + "1" + "}" * 101, "a.json", "the limit is 100 levels", id="just-too-deep"
        ),
        pytest.param(" " * (MAX_BYTES + 1), "a.json", "larger than 1 MB", id="large"),
        ("[1]", "a.json", "holds a list"),
        ("batch = 4", "a.toml", "plain text"),
        ("# nothing\n", "a.yaml", "no settings"),
        (b"PK\x03\x04", "training_args.bin", "pickle"),
    ],
)
def test_errors_name_file_line_and_cause(read, content, name, message):
    with pytest.raises(BadInput, match=f"--job .*{name}.*{message}"):
        read(content, name)


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "none.yaml", tmp_path):
        with pytest.raises(BadInput, match="cannot read it"):
            read_document(path, "--job")
