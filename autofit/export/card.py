"""The README.md of a trained model. It is made to be published, so it has no sample, secret or path of the user's."""

import json
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import yaml

from autofit.result import SearchResult
from autofit.secrets import hide_secrets
from autofit.tasks.measures import Scores

_PIPELINES = {
    "causal-lm": "text-generation",
    "dpo": "text-generation",
    "masked-lm": "fill-mask",
    "sequence-classification": "text-classification",
    "token-classification": "token-classification",
    "image-classification": "image-classification",
    "speech-seq2seq": "automatic-speech-recognition",
    "image-text": "image-text-to-text",
    "embedding": "feature-extraction",
}
# PEFT's own classes by its task, for what transformers does not load: a prompt, and an adapter with a new head.
_CLASSES = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
}


def public_name(source: str) -> str:
    """A name on the Hub as it is, and only the last part of a path or an address."""
    path = Path(source.partition("://")[2].partition("?")[0].rpartition("@")[2] or source)
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists()
    path = path.absolute().parent if path.name == "config.json" else path.absolute()
    return hide_secrets(source if is_hub_name else path.name, ())


def _code(value: object) -> str:
    return "`" + " ".join(str(value).replace("`", "'").split()) + "`"


def model_card(
    result: SearchResult,
    folder: Path,
    settings: Mapping[str, object],
    scores: Mapping[str, Scores],
    *,
    is_adapter: bool,
    classes: int | None,
) -> str:
    """`scores` has those `before` and `after`, and `classes` is the size of a new head."""
    assert result.best is not None
    workload, is_local = result.workload, Path(result.workload.model).is_absolute()
    base = public_name(workload.model) if is_local else workload.model
    tags = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": None if is_local else base,
        "pipeline_tag": _PIPELINES.get(workload.task),
        "tags": ["autofit"],
    }
    facts = {
        "Base model": base,
        "Revision": workload.revision,
        "Earlier adapter": workload.adapter and public_name(workload.adapter),
        "Task": workload.task,
        "Language": workload.language,
        "Recipe": result.best.label,
        **settings,
        "Libraries": ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft")),
    }
    before, after = scores.get("before", {}), scores.get("after", {})
    rows = [f"| {name} | {shown(before.get(name))} | {shown(value)} |" for name, value in after.items()]
    table = ["| measure | before training | after training |", "| --- | --- | --- |", *rows]
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in tags.items() if value})}---",
        f"# {'An adapter for' if is_adapter else 'A fine-tuning of'} {_code(base)}",
        "## How to load it",
        f"```python\n{_loading(result, folder, is_adapter, classes)}\n```",
        "## Scores",
        "\n".join(table) if rows else "It was not evaluated.",
        "## Training",
        "\n".join(f"- {name}: {_code(value)}" for name, value in facts.items() if value not in (None, "")),
        "autofit chose the recipe:",
        "\n".join(f"- {_code(key)}: {_code(value)}" for key, value in result.best.recipe.items()),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def shown(score: float | None) -> str:
    return "unknown" if score is None else f"{score:.4f}" if abs(score) < 10 else f"{score:.2f}"


def _loading(result: SearchResult, folder: Path, is_adapter: bool, classes: int | None) -> str:
    workload, peft = result.workload, (result.setup and result.setup.peft) or {}
    place = json.dumps(folder.as_posix()) + (", trust_remote_code=True" if workload.trust_remote_code else "")
    if is_adapter and (classes or peft["peft_type"] != "LORA"):
        kind = "AutoPeftModel" + _CLASSES.get(peft.get("task_type", ""), "")
        head = f", num_labels={classes}, ignore_mismatched_sizes=True" if classes else ""
        return f"from peft import {kind}\n\nmodel = {kind}.from_pretrained({place}{head})"
    if workload.task in _PIPELINES:
        return f'from transformers import pipeline\n\nmodel = pipeline("{_PIPELINES[workload.task]}", model={place})'
    return (
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer\n\n"
        f"model = AutoModelForSeq2SeqLM.from_pretrained({place})\ntokenizer = AutoTokenizer.from_pretrained({place})"
    )
