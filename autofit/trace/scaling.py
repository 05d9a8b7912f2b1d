"""From one recorded step of a user's command to its memory and its time at another batch, or with other options.

These figures choose what to run next and give advice. Whatever is said to fit has had a run of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from autofit.trace.base import TRAINING_PHASES, Trace, Work, steady_and_rest
from autofit.trace.epoch import SHARES, Epoch, MicroSteps
from autofit.trace.replay import ALWAYS_SHOWN
from autofit.trace.timing import Floats, Hardware, span_costs


class Step:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.kinds = list(dict.fromkeys([*ALWAYS_SHOWN, *trace.kinds]))
        events = np.array(trace.events, dtype=int)
        blocks = np.maximum(events, ~events)
        change = np.where(events >= 0, 1.0, -1.0) * np.array(trace.sizes)[blocks]
        kinds = np.array([self.kinds.index(kind) for kind in trace.kinds])[blocks]
        # Live bytes of each kind after each event.
        self._live = np.array(
            [np.cumsum(np.where(kinds == row, change, 0)) for row in range(len(self.kinds))]
        )
        self._spans = np.searchsorted([span.start for span in trace.spans], range(len(events)), "right") - 1
        self._later = np.array([span.micro_step > 0 and span.phase != "optimizer" for span in trace.spans])

    def peak(self, factors: Mapping[str, float], accumulates: bool) -> tuple[dict[str, int], str]:
        """The breakdown at the fullest moment and that moment's phase, with each kind scaled by its factor."""
        live = self._scaled(self._live, factors)
        if accumulates and not self._later.any():  # Later micro-steps start with all gradients there.
            gradients = live[self.kinds.index("gradients")]
            gradients[:] = gradients.max()
        moment = int(np.argmax(np.where(accumulates | ~self._later[self._spans], live.sum(axis=0), 0)))
        phase = self.trace.spans[self._spans[moment]].phase
        return self._named(live[:, moment]), phase if phase in TRAINING_PHASES else TRAINING_PHASES[0]

    def resting(self, factors: Mapping[str, float]) -> dict[str, int]:
        """What lives between two steps."""
        return self._named(self._scaled(self._live[:, [self.trace.spans[1].start - 1]], factors)[:, 0])

    @property
    def state_bytes(self) -> int:
        return int(self._live[:3].sum(axis=0).max())

    def _scaled(self, live: Floats, factors: Mapping[str, float]) -> Floats:
        scaled: Floats = live * np.array([factors.get(kind, 1.0) for kind in self.kinds])[:, None]
        return scaled

    def _named(self, sizes: Floats) -> dict[str, int]:
        named = zip(self.kinds, sizes, strict=True)
        return {kind: int(size) for kind, size in named if size or kind in ALWAYS_SHOWN}

    def seconds(self, hardware: Hardware, batch_factors: Floats, grad_accums: Floats) -> Floats:
        """One optimizer step at each of these batches."""
        earlier, last = self._micro_steps(hardware, batch_factors, 1)
        return earlier * (grad_accums - 1) + last

    def speedup(self, hardware: Hardware, batch_factor: float, epoch: Epoch) -> float:
        """At the data's lengths, were all work but the optimizer's to shrink with the tokens."""
        return epoch.speedup(self._micro_steps(hardware, batch_factor * SHARES, epoch.key_shares))

    def _micro_steps(self, hardware: Hardware, factors: Floats, keys: Floats | float) -> MicroSteps:
        optimizer = np.zeros_like(factors)
        passes: dict[int, Floats] = defaultdict(lambda: np.zeros_like(factors))
        for span in self.trace.spans:
            if span.phase == "optimizer":
                optimizer += span_costs(span.work, hardware, None, factors).seconds
            else:
                passes[span.micro_step] += span_costs(span.work, hardware, 1, factors, keys).seconds
        steady, rest = steady_and_rest(list(passes.values()))
        return MicroSteps(steady, rest + optimizer)


def work_seconds(work: Counter[Work], hardware: Hardware) -> float:
    return float(span_costs(work, hardware, None, np.ones(1)).seconds[0])
