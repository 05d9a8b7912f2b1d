"""Each measure against a case that is worked out by hand."""

import math

import pytest

from autofit.tasks import measures


def test_classes():
    scores = measures.class_scores([0, 0, 1, 1], [0, 1, 1, 2])
    assert scores == pytest.approx({"accuracy": 0.5, "f1": (2 / 3 + 1 / 2 + 0) / 3})
    scores = measures.multi_label_scores([[2, -1], [1, 1]], [[1, 0], [0, 1]])
    assert scores == pytest.approx({"accuracy": 0.5, "f1": 0.8})


def test_regression():
    assert measures.regression_scores([[2], [4], [6]], [1, 2, 3]) == pytest.approx(
        {"rmse": math.sqrt(14 / 3), "pearson": 1}
    )
    assert math.isnan(measures.regression_scores([1, 1], [1, 2])["pearson"])


@pytest.mark.parametrize(
    ("answer", "label", "f1"),
    [
        ("B-A I-A O B-B", "B-A I-A O B-B", 1),
        ("B-A O O B-B", "B-A I-A O B-B", 0.5),
        ("B-A B-A O O", "B-A I-A O O", 0),
        ("I-A I-A I-B O", "B-A I-A B-B O", 1),
        ("B-A E-A S-A O", "B-A E-A O O", 2 / 3),
    ],
)
def test_an_entity_counts_only_whole(answer, label, f1):
    names = sorted({*answer.split(), *label.split()})
    answers, labels = ([[names.index(tag) for tag in tags.split()]] for tags in (answer, label))
    assert measures.tag_scores(answers, labels, dict(enumerate(names)))["entity_f1"] == pytest.approx(f1)


def test_retrieval_takes_an_equal_text_for_the_positive():
    east, north = [1, 0], [0, 1]
    texts = [("a", "same"), ("b", "same"), ("c", "other")]
    scores = measures.retrieval_scores([[east, east], [east, east], [east, north]], texts)
    assert scores == {"retrieval_accuracy": pytest.approx(2 / 3)}


def test_texts():
    assert measures.transcript_scores([" The cat,  sat.", ""], ["the cat sat", "down"])["wer"] == 0.25
    assert measures.translation_scores(["a b c d"], ["a b c d"]) == pytest.approx({"chrf": 100, "bleu": 100})
