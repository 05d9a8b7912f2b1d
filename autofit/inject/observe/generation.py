"""Generation in a trial: always to the full length, and only once where it is part of every step, as in GRPO."""

import copy
import pickle
import time
from collections import Counter
from typing import Any

import torch

from autofit.hooks.upstream import wrap
from autofit.inject.events import Observations
from autofit.inject.observe.observer import Observer
from autofit.inject.plan import Plan
from autofit.trace.base import Work

# A token that is likely to be an ordinary one.
_FILLER = 100
_CONTINUOUS = ("use_transformers_continuous_batching", "use_transformers_paged")


def without_vllm(arguments: Any, plan: Plan) -> None:
    """vLLM runs on no virtual card, and a server of the user's must not be sent a trial's weights."""
    if any(getattr(arguments, name, False) for name in _CONTINUOUS):
        plan.refuse("continuous batching takes a share of any free memory; turn it off for this estimate")
    if not getattr(arguments, "use_vllm", False):
        return
    mode, is_grpo = getattr(arguments, "vllm_mode", None), hasattr(arguments, "steps_per_generation")
    if mode not in ("colocate", "server") or not is_grpo or plan.device == "cpu":
        plan.refuse("it uses vLLM in a way that autofit does not model; turn use_vllm off for this estimate")
    arguments.use_vllm = False
    arguments.autofit_vllm_share = arguments.vllm_gpu_memory_utilization if mode == "colocate" else 0.0


class Generation:
    def __init__(self, trainer: Any, observer: Observer) -> None:
        self.trainer, self.observer, self.plan = trainer, observer, observer.plan
        arguments = trainer.args
        self.is_in_training = hasattr(arguments, "steps_per_generation")
        self._share = getattr(arguments, "autofit_vllm_share", None)
        # Whether its memory has been seen beside the optimizer's state.
        self.is_known = not self.is_in_training or self._share is not None
        # Completions of the full length would all be masked out.
        trainer.mask_truncated_completions = False
        if self._share is not None:
            size_bytes = int(self._share * torch.cuda.get_device_properties(arguments.device).total_memory)
            self._vllm = torch.empty(size_bytes, dtype=torch.uint8, device=arguments.device)
            self.plan.report(Observations(vllm_bytes=size_bytes))
        wrap("transformers:GenerationMixin.generate", self._generate)

    def _generate(self, generate: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("generation_config") or model.generation_config
        length = kwargs.get("max_new_tokens") or config.max_new_tokens
        prompts: Any = args[0] if args else kwargs.get("input_ids")

        def run(tokens: int | None) -> Any:
            limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            if tokens is None:
                limits = {"min_length": kwargs.get("max_length") or config.max_length}
            if kwargs.get("generation_config") is None:
                return generate(model, *args, **(kwargs | limits))
            vars(limited := copy.deepcopy(config)).update(limits)
            return generate(model, *args, **(kwargs | {"generation_config": limited}))

        extends_prompts = not (config.return_dict_in_generate or model.config.is_encoder_decoder)
        can_be_made_up = self.is_in_training and length and prompts is not None and extends_prompts
        if not can_be_made_up or (self.observer.phase == "evaluation" and self._share is None):
            self.is_known |= self.observer.applied > 0 and self.observer.phase == "training"
            return run(length)
        if self.is_known or not self.observer.applied:
            return torch.nn.functional.pad(prompts, (0, length), value=min(_FILLER, int(prompts.max())))
        self.is_known = True
        return self._measured(run, length)

    def _measured(self, run: Any, length: int) -> Any:
        observer, arguments, begun = self.observer, self.trainer.args, time.perf_counter()
        observer.mark("generation")
        if self.plan.device == "virtual":
            # Reading the prompts gives the first token, and each later one takes what the second does.
            first, two = (self._work(run, tokens) for tokens in (1, 2))
            work = first + Counter({one: count * (length - 1) for one, count in (two - first).items()})
            (self.plan.folder / f"generation-{self.plan.rank}").write_bytes(pickle.dumps(work))
        start = observer.clock()
        completions = run(length)
        micro_steps = arguments.steps_per_generation * getattr(arguments, "num_iterations", 1)
        per_step = arguments.gradient_accumulation_steps / micro_steps
        self.plan.report(Observations(generation_s=observer.clock() - start, generations_per_step=per_step))
        observer.enter("training")
        observer.paused_s += time.perf_counter() - begun
        return completions

    def _work(self, run: Any, tokens: int) -> Counter[Work]:
        with (recorder := self.observer.new_recorder()):
            run(tokens)
        return recorder.span.work
