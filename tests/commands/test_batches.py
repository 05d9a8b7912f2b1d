import random
from types import SimpleNamespace

import datasets
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from autofit.inject.observe import batches as module


@pytest.fixture
def told(monkeypatch):
    """What the caller is told, while every DataLoader gives its worst batch."""
    for name in ("_index_sampler", "__iter__", "__init__"):
        monkeypatch.setattr(DataLoader, name, vars(DataLoader)[name])
    facts = {}

    def report(event):
        facts.update({name: value for name, value in vars(event).items() if value})

    module.WorstBatches(SimpleNamespace(report=report)).applies = lambda: True
    return facts


def padded(rows):
    return {
        name: pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True) for name in rows[0]
    }


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize("seed", range(3))
def test_each_field_is_as_long_as_it_can_get(kind, seed, told):
    chance = random.Random(seed)
    rows = [{name: [1] * chance.randint(1, 90) for name in ("input_ids", "labels")} for _ in range(200)]
    rows[chance.randrange(200)] = {"input_ids": [1], "labels": [1] * 95}
    rows.append({"input_ids": [1] * 300, "labels": [1]})
    shapes = [
        {name: tuple(tensor.shape) for name, tensor in batch.items()}
        for batch in DataLoader(kind(rows), 4, collate_fn=padded)
    ]
    assert shapes == [{"input_ids": (4, 300), "labels": (4, 95)}] * 51
    assert told["longest"] == 300


def test_samples_cut_to_one_length_still_get_padding(told):
    rows = [{"input_ids": [1] * length} for length in [64] * 20 + [60, 5]]
    assert next(iter(DataLoader(rows, 4, collate_fn=padded)))["input_ids"].sum(1).tolist() == [64, 64, 64, 60]


def test_data_that_fills_no_batch_does_not_withhold_the_verdict(told):
    assert list(DataLoader([{"input_ids": [1]}], 4, drop_last=True)) == []
    assert "unjudged" not in told


def test_conversations_are_sized_by_their_text(told):
    rows = [{"messages": [{"content": "hi"}] * turns} for turns in (2, 9, 0, 3)] + [
        {"messages": [{"content": "x" * 40}]}
    ]
    assert module.scan(datasets.Dataset.from_list(rows).select([4, 2, 1]), list)[1] == {
        "messages": [40, 0, 18]
    }


def test_a_sampler_with_a_token_budget_keeps_its_own_batches(told):
    rows = [{"input_ids": [1] * length} for length in (10, 10, 10, 10, 30, 25, 25)]
    loader = DataLoader(rows, batch_sampler=[[0, 1, 2, 3], [4], [5, 6]], collate_fn=padded)
    assert next(iter(loader))["input_ids"].shape == (2, 25)


def test_a_sampler_that_repeats_samples_keeps_its_batch_size(told):
    rows = [{"input_ids": [1] * length} for length in (3, 7)]
    assert next(iter(DataLoader(rows, 6, sampler=[0, 0, 0, 1, 1, 1], collate_fn=padded)))[
        "input_ids"
    ].shape == (6, 7)


class Stream(IterableDataset):
    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        return ({"input_ids": [1] * length} for length in self.lengths)


def test_a_stream_is_read_to_its_end(told):
    assert next(iter(DataLoader(Stream([3] * 50 + [70]), 1, collate_fn=padded)))["input_ids"].shape == (1, 70)
    assert "unjudged" not in told


def test_a_stream_that_may_hold_longer_samples_gets_no_verdict(told, monkeypatch):
    monkeypatch.setattr(module, "SCAN_S", 0.05)
    next(iter(DataLoader(Stream(range(1, 10**9)), 1, collate_fn=padded)))
    assert "a later one may be longer" in told["unjudged"]
