"""Dialogues keep all their content, and only the assistant's tokens are scored."""

import json
import random
from pathlib import Path

import datasets
import pytest
import tiny_models
import transformers
from tiny_models import prepare
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from autofit.errors import BadInput
from autofit.samples import reading
from autofit.setup import Workload

CHATML = (
    "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ENDS = ["<|end|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"]
CALL = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def encode(monkeypatch):
    """Rows as their texts, with what is scored in «», and the notes. The tokenizer has a token for each byte."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    letters = Tokenizer(models.BPE(vocabulary, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<|end|>", bos_token="<s>"
    )
    tokenizer.add_tokens(ENDS)
    monkeypatch.setattr(reading, "require_processor", lambda _: tokenizer)

    def marked(row):
        text, was_scored = "", False
        for token, label in zip(row["input_ids"], row.get("labels", row["input_ids"]), strict=True):
            assert label in (token, -100)
            text += {(False, True): "«", (True, False): "»"}.get((was_scored, label == token), "")
            text, was_scored = text + tokenizer.decode([token]), label == token
        return text + "»" * was_scored

    def run(rows, template=CHATML, **options):
        tokenizer.chat_template = template
        settings = {"seq_len": 4000, "loss_on": "assistant", **options}
        workload = Workload(model="m", task="causal-lm", **settings)
        samples = prepare(rows, workload, tiny_models.config("causal-lm"))
        return [marked(row) for row in samples], " ".join(samples.notes)

    return run


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "S"}, user("Q"), assistant("A")]},
        {"system": "S", "conversations": [{"from": "Human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {
            "system": "S",
            "messages": json.dumps([user([{"type": "text", "text": "Q"}]), assistant("A")], indent=1),
        },
        {
            "system": "S",
            "chat": str([{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]),
        },
        {"System Prompt": "S", "question": "Q", "response": "A"},
        {"system": "S", "instruction": "Q", "input": None, "output": "A"},
        {"prompt": [{"role": "system", "content": "S"}, user("Q")], "completion": [assistant("A")]},
        {"system": "S", "user": "Q", "assistant": "A"},
        {"system": b"S", "prompt": b"Q", "completion": b"A"},
    ],
)
def test_every_form_of_one_dialogue_reads_alike(encode, row):
    assert encode([row]) == (["<|system|>S<|end|><|user|>Q<|end|><|assistant|>«A<|end|>»"], "")


def test_context_history_and_unscored_turns(encode):
    rows = [
        {"question": "Q", "context": "C", "answer": "A"},
        {"instruction": "Q", "output": "A", "history": [["q", "a"]]},
        {"messages": [user("q"), assistant("a", weight=0), user("Q"), assistant("A")]},
        {"prompt": [user("q"), assistant("a"), user("Q")], "completion": "A"},
        {"text": "T"},
    ]
    start, end = "<|user|>q<|end|><|assistant|>", "<|user|>Q<|end|><|assistant|>«A<|end|>»"
    assert encode(rows)[0] == [
        end.replace("Q", "Q\n\nC"),
        f"{start}«a<|end|>»{end}",
        f"{start}a<|end|>{end}",
        f"{start}a<|end|>{end}",
        "«T<|end|>»",
    ]


OPENAI = [
    assistant(None, tool_calls=[{"id": "1", "function": {"name": "add", "arguments": '{"x": 1}'}}]),
    {"role": "tool", "content": "R"},
]
ANTHROPIC = [
    assistant([{"type": "tool_use", "name": "add", "input": {"x": 1}}]),
    user([{"type": "tool_result", "content": [{"type": "text", "text": "R"}]}]),
]
SHAREGPT = [
    {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
    {"from": "observation", "value": "R"},
]


@pytest.mark.parametrize("turns", [OPENAI, ANTHROPIC, SHAREGPT])
def test_tools_are_kept_where_the_template_has_no_place_for_them(encode, turns):
    row = {"messages": [user("Q"), *turns, assistant("A")], "tools": [{"name": "add", "description": "SUMS"}]}
    (text,), notes = encode([row])
    assert "SUMS" in text.partition("<|user|>")[0]
    assert text.endswith(
        f"«{CALL}<|end|>»<|user|><tool_response>\nR\n</tool_response><|end|><|assistant|>«A<|end|>»"
    )
    assert "no chat format for tools" in notes


def test_a_dialogue_reads_alike_from_parquet(encode, tmp_path):
    other = [assistant(None, tool_calls=[{"function": {"name": "neg", "arguments": '{"y": 2}'}}])]
    rows = [{"messages": [user("Q"), *turns, assistant("A")]} for turns in (OPENAI, other)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert encode(tmp_path / "a.parquet")[0] == encode(rows)[0]


def test_a_system_prompt_that_the_template_refuses_joins_the_users_turn(encode):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    texts, notes = encode([{"system": "S", "prompt": "Q", "completion": "A"}], strict)
    assert texts == ["<|user|>S\n\nQ<|end|><|assistant|>«A<|end|>»"] and "system prompt" in notes


def test_whatever_is_left_out_is_named(encode):
    rows = [
        {"prompt": "Q", "completion": "A", "source": "web"},
        {"prompt": "Q", "completion": None},
        {"messages": [user("Q"), assistant("")]},
        {"messages": [user([{"type": "input_audio"}, {"type": "text", "text": "Q"}]), assistant("A")]},
        {"prompt": "Q" * 99, "completion": "A"},
        {"prompt": "Q", "completion": "A", "answer": "B"},
    ]
    texts, notes = encode(rows, seq_len=50)
    assert len(texts) == 3
    for words in (
        "source",
        "no answer are left out (2 rows, the first at the dataset, row 2)",
        "input_audio",
        "row 5",
        "column answer",
    ):
        assert words in notes
    with pytest.raises(BadInput, match="longer --seq-len"):
        encode(rows[4:5], seq_len=50)


def test_a_base_model_scores_the_completion_with_no_template(encode):
    rows = [{"prompt": "Q", "completion": "A"}, {"messages": [user("Q"), assistant("A")]}]
    assert encode(rows, None)[0] == ["Q\n«A<|end|>»", "user: Q\nassistant:« A<|end|>»"]


def test_all_tokens_on_request_and_in_an_export_of_the_first_release(encode):
    rows = [{"instruction": "Q", "input": "C", "output": "A"}]
    assert encode(rows, loss_on="all")[0] == ["«<|user|>Q\n\nC<|end|><|assistant|>A<|end|>»"]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3_1", "gemma"])
def test_random_dialogues_score_what_trls_marked_templates_do(encode, name):
    folder = Path(pytest.importorskip("trl").__file__).parent / "chat_templates"
    draw, words = random.Random(name), ["yes", "assistant", "user\n", "é", "{a}", "  b"]
    rows = [
        {
            "messages": [
                say(f"x{''.join(draw.choices(words, k=4))}x")
                for say in [user, assistant] * draw.randint(1, 4)
            ]
        }
        for _ in range(20)
    ]
    plain, with_marks = (
        (folder / f"{name}{suffix}.jinja").read_text("utf-8") for suffix in ("", "_training")
    )
    assert encode(rows, plain) == encode(rows, with_marks)


def test_a_template_that_rewrites_earlier_answers(encode):
    template = (Path(pytest.importorskip("trl").__file__).parent / "chat_templates/qwen3.jinja").read_text(
        "utf-8"
    )
    turns = [
        user("Q"),
        *OPENAI,
        assistant("a", reasoning_content="t"),
        user("a"),
        assistant("A", reasoning_content="T"),
    ]
    (text,), notes = encode([{"messages": turns}], template)
    scored = [piece.partition("»")[0] for piece in text.split("«")[1:]]
    assert scored == [f"{piece}<|im_end|>\n" for piece in (CALL, "a", "<think>\nT\n</think>\n\nA")]
    assert "reasoning of earlier answers" in notes
