"""Users' config files, written and read."""

import json

from autofit.configs import settings
from autofit.configs.files import Files
from autofit.configs.framework import Environment
from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import make_job
from autofit.plugin import Context
from autofit.search.recipes import recipe_of

FACTS = ModelFacts(
    parameters=10**8,
    hidden_size=512,
    supports_checkpointing=True,
    attention_kernels=("eager", "sdpa", "flash"),
    checkpointing_keywords=("every_n_layers", "offload"),
    peft_task="CAUSAL_LM",
)


def context(**options):
    job = make_job("some/model", options)
    return Context(job, Budget(card=find_card("4090", None), gpus=job.gpus), FACTS)


def read_files(folder, *documents, **environment):
    """Documents are dicts (JSON) or text (YAML). The n-th is saved as n.json or n.yaml."""
    paths = []
    for index, document in enumerate(documents):
        is_text = isinstance(document, str)
        paths.append(folder / f"{index}.{'yaml' if is_text else 'json'}")
        paths[-1].write_text(document if is_text else json.dumps(document))
    files = Files.at(paths)
    return files, settings.read(
        files, Environment(**{"card": find_card("4090"), "stored_dtype": "bfloat16", **environment})
    )


def recipe(config):
    return recipe_of(config.setup, context())
