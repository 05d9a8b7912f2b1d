"""The usual measures of each task, from what a model answered and what was right."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

Scores = dict[str, float]

# A tag of the schemes BIO, BIOES and BILOU: its place in the entity, and the entity's type.
_ENTITY_TAG = re.compile(r"([BIESLU])-(.+)")


def _f1(right: int, answered: int, wanted: int) -> float:
    return 2 * right / (answered + wanted) if right else 0.0


def class_scores(answers: Sequence[int], labels: Sequence[int]) -> Scores:
    """F1 is the mean over the classes that occur."""
    answered, wanted = Counter(answers), Counter(labels)
    right = Counter(label for answer, label in zip(answers, labels, strict=True) if answer == label)
    each = [_f1(right[label], answered[label], wanted[label]) for label in answered | wanted]
    return {"accuracy": right.total() / len(labels), "f1": sum(each) / len(each)} if labels else {}


def multi_label_scores(logits: ArrayLike, labels: ArrayLike) -> Scores:
    """A sample is right if all its labels are. F1 is over all labels together."""
    answered, wanted = np.asarray(logits) > 0, np.asarray(labels) > 0.5
    f1 = _f1(int((answered & wanted).sum()), int(answered.sum()), int(wanted.sum()))
    return {"accuracy": float((answered == wanted).all(axis=-1).mean()), "f1": f1}


def regression_scores(answers: ArrayLike, labels: ArrayLike) -> Scores:
    answered, wanted = np.ravel(answers), np.ravel(labels)
    pearson = np.corrcoef(answered, wanted)[0, 1] if np.ptp(answered) and np.ptp(wanted) else math.nan
    return {"rmse": math.sqrt(np.mean((answered - wanted) ** 2)), "pearson": float(pearson)}


def tag_scores(
    answers: Sequence[Sequence[int]], labels: Sequence[Sequence[int]], names: Mapping[int, str]
) -> Scores:
    """Where the tags mark entities, F1 counts those whose type and both ends are right, as CoNLL's does."""
    scores = class_scores(*([tag for tags in side for tag in tags] for side in (answers, labels)))
    if not scores or not any(name.startswith(("B-", "I-")) for name in names.values()):
        return scores
    answered, wanted = (
        {(at, *entity) for at, tags in enumerate(side) for entity in _entities(names[tag] for tag in tags)}
        for side in (answers, labels)
    )
    return {
        "accuracy": scores["accuracy"],
        "entity_f1": _f1(len(answered & wanted), len(answered), len(wanted)),
    }


def _entities(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """The type, the first word and the last word of each."""
    found, open_type = list[tuple[str, int, int]](), None
    for at, tag in enumerate(tags):
        place, kind = match.groups() if (match := _ENTITY_TAG.fullmatch(tag)) else ("O", "")
        if place in "IEL" and kind == open_type:
            found[-1] = (kind, found[-1][1], at)
        elif kind:
            found.append((kind, at, at))
        open_type = kind if place in "BI" else None
    return found


def retrieval_scores(embeddings: ArrayLike, texts: Sequence[Sequence[Hashable]]) -> Scores:
    """How often the nearest of all positives and negatives is a positive of the anchor. Both are samples × texts."""
    vectors = np.asarray(embeddings)
    # A sample may have fewer negatives than there is room for.
    places = [
        (at, slot) for at, sample in enumerate(texts) for slot in range(1, min(len(sample), vectors.shape[1]))
    ]
    candidates = [texts[at][slot] for at, slot in places]
    nearest = (vectors[:, 0] @ np.stack([vectors[place] for place in places]).T).argmax(axis=1)
    # By the text, since one may stand in several samples.
    pairs = {(anchor, positive) for anchor, positive, *_ in texts}
    right = sum((sample[0], candidates[at]) in pairs for sample, at in zip(texts, nearest, strict=True))
    return {"retrieval_accuracy": right / len(texts)}


def translation_scores(answers: list[str], references: list[str]) -> Scores:
    from sacrebleu import BLEU, CHRF

    measures = {"chrf": CHRF(), "bleu": BLEU(force=True)}
    return {name: measure.corpus_score(answers, [references]).score for name, measure in measures.items()}


def transcript_scores(answers: list[str], references: list[str]) -> Scores:
    """Case and punctuation do not count."""
    import jiwer

    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces()])
    wanted, answered = plain(references), plain(answers)
    return {"wer": float(jiwer.wer(wanted, answered)), "cer": float(jiwer.cer(wanted, answered))}
