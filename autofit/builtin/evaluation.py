"""Score a Trainer's model by its task's usual measure, in the memory that an evaluation of the loss takes.

Each batch is reduced at once to a few numbers or tokens for each sample, so no logits pile up.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch.distributed import fsdp

from autofit.builtin.base import Batch
from autofit.hooks.upstream import attribute
from autofit.library_types import Trainer
from autofit.nested import map_nested
from autofit.setup import Workload
from autofit.tasks import TASKS, measures, tokens
from autofit.tasks.measures import Scores

# Generating takes a pass for each token, and retrieval compares every pair, so both use only so many samples.
MOST_GENERATED, MOST_RETRIEVED = 200, 1000
# An answer is cut at twice its reference and this many tokens. An untrained model may never end one.
_SPARE_TOKENS = 8


def random_state() -> Callable[[], None]:
    """A function that puts every generator back to where it is now."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)

    return restore


def read_seeded(dataset: Any, index: int, *seed: int) -> Any:
    """A sample whose masks depend only on its index and the seed."""
    state = np.random.get_state()
    np.random.seed([index, *seed])
    try:
        return dataset[index]
    finally:
        np.random.set_state(state)


class _CutShort(Exception):
    pass


def evaluate(
    trainer: Trainer, workload: Workload, *, worst_case: bool = False, stop: Callable[[], bool] = bool
) -> Scores:
    """The scores on the Trainer's evaluation data. Every rank calls it, from a callback, and gets the same.

    `worst_case` takes the most memory that this can, and gives no scores. Nor does it once `stop` is true on any rank.
    """
    restore = random_state()
    trainer.model.eval()
    # The loss is to be the plain mean of this rank's batch.
    plain = mock.patch.multiple(trainer, model_accepts_loss_kwargs=False, label_smoother=None)
    try:
        with plain, torch.no_grad():
            return _Evaluation(trainer, workload, worst_case, stop).scores()
    except _CutShort:
        return {}
    finally:
        restore()
        torch.cuda.empty_cache()  # Blocks of these sizes would only split up what training needs.


class _Evaluation:
    def __init__(
        self, trainer: Trainer, workload: Workload, worst_case: bool, stop: Callable[[], bool]
    ) -> None:
        self._trainer, self._workload, self._worst_case, self._stop = trainer, workload, worst_case, stop
        self._model, self._data, self._task = trainer.model, trainer.eval_dataset, TASKS.get(workload.task)

    def scores(self) -> Scores:
        task, name, size = self._task, self._workload.task, self._trainer.args.per_device_eval_batch_size
        indexes = self._spread(MOST_RETRIEVED if name == "embedding" else len(self._data))
        losses, counts, answers = zip(*self._each_batch(indexes, size, self._predict), strict=True)
        texts = self._generated(size) if task and task.has_target else []
        if self._worst_case:
            return {}
        total = sum(loss * count for loss, count in zip(losses, counts, strict=True) if count)
        loss = total / (sum(counts) or 1)
        scores, answered = {"eval_loss": loss}, [answer for batch in answers for answer in batch]
        if task is None:
            return scores
        if task.new_head:
            return scores | self._label_scores(*map(list, zip(*answered, strict=True)))
        if task.has_target:
            tokenizer = getattr(self._trainer.processing_class, "tokenizer", self._trainer.processing_class)
            if tokenizer is None:  # The data came encoded, and nothing turns it back into words.
                return scores
            measure = measures.translation_scores if task.has_length else measures.transcript_scores
            decode = partial(tokenizer.batch_decode, skip_special_tokens=True)
            return scores | measure(*(decode(list(ids)) for ids in zip(*texts, strict=True)))
        if name == "embedding":
            rows = ([row["input_ids"], *row["other_ids"]] for row in map(self._data.__getitem__, indexes))
            keys = [[tokens.as_ids(ids).tobytes() for ids in row] for row in rows]
            return scores | measures.retrieval_scores(answered, keys)
        if name == "dpo":
            return scores | {"reward_accuracy": sum(answered) / sum(counts)}
        return scores | {"perplexity": torch.tensor(loss, dtype=torch.float64).exp().item()}

    def _spread(self, most: int) -> list[int]:
        count = min(most, len(self._data))
        return [at * len(self._data) // count for at in range(count)]

    def _each_batch(self, indexes: Sequence[int], size: int, reduce: Callable[[Batch], Any]) -> list[Any]:
        """What `reduce` gives for each batch, in order. A rank with none left repeats one, to keep in step."""
        from accelerate.utils import gather_object

        trainer, args, kept = self._trainer, self._trainer.args, []
        starts = range(0, len(indexes), size)
        for first in range(0, len(starts), args.world_size):
            place = first + args.process_index
            rows = [read_seeded(self._data, at) for at in indexes[starts[place % len(starts)] :][:size]]
            kept.append((place, reduce(trainer.data_collator(rows))))
            asked = torch.tensor([int(self._stop())], device=args.device)
            if not self._worst_case and trainer.accelerator.gather(asked).cpu().any():
                raise _CutShort
        by_place = dict(kept if self._worst_case else gather_object(kept))
        return [by_place[place] for place in sorted(by_place) if self._worst_case or place < len(starts)]

    def _predict(self, batch: Batch) -> tuple[float, int, list[Any]]:
        """The batch's mean loss, how many terms that has, and the answers."""
        trainer, task, name = self._trainer, self._task, self._workload.task
        count: Any = task.count_scored(dict(batch)) if task else None
        has_answers = bool(task and task.new_head) or name == "embedding"
        # TRL would take the mean over all ranks, and so count repeated batches.
        with mock.patch.object(trainer.accelerator, "gather", lambda values: values):
            loss, outputs, _ = trainer.prediction_step(self._model, batch, not has_answers)
        outputs, answers = outputs[0] if isinstance(outputs, tuple) else outputs, []
        if name == "dpo":
            logged = attribute(trainer, "_metrics").pop("eval")
            trainer._metrics["eval"] = type(logged)(list)
            answers = [logged["rewards/accuracies"][-1] * int(count or 0)]
        elif name == "embedding":
            count, answers = len(outputs), list(outputs.float().cpu().numpy())
        elif has_answers:
            labels = batch["labels"]
            chosen = outputs.float() if labels.is_floating_point() else outputs.argmax(dim=-1)
            answers = list(zip(chosen.cpu().tolist(), labels.tolist(), strict=True))
        return float(loss), 1 if count is None else int(count), answers

    def _label_scores(self, answers: list[Any], labels: list[Any]) -> Scores:
        config = self._model.config
        if self._task and self._task.labels_tokens:
            scored = [np.not_equal(tags, tokens.IGNORED) for tags in labels]
            answers, labels = (
                [np.compress(kept, tags).tolist() for kept, tags in zip(scored, side, strict=True)]
                for side in (answers, labels)
            )
            return measures.tag_scores(answers, labels, config.id2label)
        if isinstance(labels[0], int):
            return measures.class_scores(answers, labels)
        if config.num_labels == 1 or config.problem_type == "regression":
            return measures.regression_scores(answers, labels)
        return measures.multi_label_scores(answers, labels)

    def _generated(self, evaluated: int) -> list[tuple[list[int], list[int]]]:
        """Each sample's greedy answer and its reference. A batch's cache takes no more than the logits of `evaluated`."""
        config, target = self._model.config, tokens.target_len(self._workload)
        target = min(target, getattr(config, "max_target_positions", target))
        source = getattr(config, "max_source_positions", self._workload.seq_len)
        decoder = config.get_text_config(decoder=True)
        width = max(decoder.hidden_size, decoder.num_attention_heads * (getattr(decoder, "head_dim", 0) or 0))
        # Keys and values on one side, and logits and their softmax on the other.
        share = target * decoder.vocab_size / (decoder.num_hidden_layers * (source + target) * width)
        size = max(int(evaluated * min(share, 1)), 1)
        indexes = range(min(size, len(self._data))) if self._worst_case else self._spread(MOST_GENERATED)
        with _generating(self._trainer):
            batches = self._each_batch(indexes, size, lambda batch: self._generate(batch, target))
        return [pair for batch in batches for pair in batch]

    def _generate(self, batch: Batch, target: int) -> list[tuple[list[int], list[int]]]:
        model, device = self._model, self._trainer.args.device
        references = [[at for at in ids if at != tokens.IGNORED] for ids in batch["labels"].tolist()]
        limits = [
            target if self._worst_case else min(2 * len(ids) + _SPARE_TOKENS, target) for ids in references
        ]
        inputs = {
            name: batch[name] for name in ("input_ids", "input_features", "attention_mask") if name in batch
        }
        inputs = map_nested(
            torch.Tensor,
            lambda value: value.to(device, model.dtype if value.is_floating_point() else None),
            inputs,
        )

        def is_stopped(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return ids.new_full((len(ids),), self._stop(), dtype=torch.bool)

        whisper = {}
        if hasattr(model, "detect_language"):
            # It may go over a clip again, which sharded ranks cannot do alone, and it fails on an answer of only padding.
            end = int(np.ravel(model.generation_config.eos_token_id)[0])
            whisper = {"force_unique_generate_call": True, "pad_token_id": end, "eos_token_id": end}
        answers = model.generate(
            **inputs,
            **whisper,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            max_new_tokens=None,
            max_length=max(limits) + 1,
            min_length=target + 1 if self._worst_case else 0,
            stopping_criteria=transformers.StoppingCriteriaList([is_stopped]),
        )
        cut = (ids[: limit + 1] for ids, limit in zip(answers.cpu().tolist(), limits, strict=True))
        return list(zip(cut, references, strict=True))


@contextmanager
def _generating(trainer: Trainer) -> Iterator[None]:
    """`generate` goes round the model's forward, where accelerate has put autocast and FSDP gathers the weights."""
    fsdp.register_fsdp_forward_method(trainer.model, "generate")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its advice on the settings would come at every batch.
    try:
        with trainer.accelerator.autocast(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
