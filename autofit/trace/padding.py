"""The trace of a causal model's batches with no padding, as it would be with some.

A mask takes sdpa from its causal kernels to the memory-efficient one. That skips nothing, keeps a length × length
bias, and gets grouped keys and values repeated. Only coarse estimates use this, to save a second dry run.
"""

from collections import Counter
from dataclasses import replace

from autofit.facts import ModelFacts
from autofit.setup import Setup
from autofit.trace.base import Trace, Work


def spares_one_row(setup: Setup, facts: ModelFacts) -> bool:
    """Whether a micro-batch of 1 takes another kernel than larger ones. A pair of answers is padded at any size."""
    is_causal = facts.peft_task == "CAUSAL_LM" and facts.task != "dpo"
    return (
        is_causal and setup.pads and not setup.framework and setup.model.get("attn_implementation") == "sdpa"
    )


def padded(trace: Trace) -> Trace:
    sizes = [size + trace.masks.get(block, 0) for block, size in enumerate(trace.sizes)]
    return replace(trace, sizes=sizes, spans=[replace(span, work=_masked(span.work)) for span in trace.spans])


def _masked(works: Counter[Work]) -> Counter[Work]:
    masked = Counter[Work]()
    for work, count in works.items():
        if work.mask_bytes:
            masked[Work("pointwise", work.width, 0, (work.mask_bytes,))] += count
            work = work._replace(kernel="attention", flops=2 * work.flops)
        masked[work] += count
    return masked
