"""What every registered strategy must do, with each of its options, on every kind of hardware."""

import copy
import dataclasses
import json
import subprocess
import sys

import pytest
import strategy_lab as lab
from strategy_lab import apart

from autofit.facts import ModelFacts
from autofit.job import Job
from autofit.plugin import Context, Strategy, When
from autofit.registry import registry, sources_of, stand_in
from autofit.search.space import Space
from autofit.setup import Setup

STRATEGIES = registry().strategies
BUDGETS = {"cpu": lab.CPU} | {name: lab.card(name) for name in ("1080ti", "t4", "a100-80gb")}
EFFECTIVE_BATCH = 2
ONE_LAYER = lab.LLAMA | {"num_hidden_layers": 1}
FACTS = {
    "causal": ModelFacts(
        parameters=10**9,
        largest_tensor=10**8,
        hidden_size=2048,
        positions=2048,
        supports_checkpointing=True,
        checkpointing_keywords=("every_n_layers", "offload"),
        attention_kernels=("eager", "sdpa", "flash"),
        peft_task="CAUSAL_LM",
        task="causal-lm",
        model_type="llama",
        has_layers=True,
        grouped_heads=True,
        only_attends=True,
    ),
    "classifier": ModelFacts(
        parameters=10**8,
        hidden_size=768,
        positions=1024,
        attention_kernels=("eager",),
        peft_task="SEQ_CLS",
        new_head=True,
        head_modules=("classifier",),
    ),
    "own": ModelFacts(parameters=10**6, largest_tensor=10**4, from_transformers=False),
    "unknown": ModelFacts(from_transformers=False, dry_run_error="it needs values"),
}

every_strategy = pytest.mark.parametrize("name", STRATEGIES)
every_budget = pytest.mark.parametrize("hardware", BUDGETS)


def contexts(hardware):
    job = Job(model="model", effective_batch=EFFECTIVE_BATCH)
    return [Context(job, BUDGETS[hardware], facts) for facts in FACTS.values()]


def recipes_with(space, name):
    """For each available option of the strategy, the recipe nearest to plain training that has it."""
    strategy = STRATEGIES[name]
    values = [option.value for option in strategy.options(space.context) if option.unavailable is None]
    plain = space.plain() | {"batch_size": 2}  # At 1, some options come to the same.
    if name == "lora_cast":  # No conflict leads to the recipes that it changes.
        plain |= {"method": "lora", "precision": "bf16" if "bf16" in space.offered["precision"] else "fp16"}
    found = [space.nearest(plain, {strategy.key: value}) for value in values]
    return [recipe for recipe in found if recipe is not None]


def is_clause(text):
    """Reasons are printed after a colon, on one line."""
    return len(text.split()) >= 2 and text == " ".join(text.split()) and not text.endswith(".")


def test_every_strategy_loads():
    assert registry().broken == {}
    assert {"method", "batch_size"} <= {strategy.key for strategy in STRATEGIES.values()}


def test_loading_the_strategies_imports_no_heavy_library():
    code = "import sys; from autofit.registry import registry; registry(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "peft", "deepspeed", "bitsandbytes"} & set(modules.split())


@every_budget
def test_values_are_unique_and_the_plain_one_comes_first(hardware):
    for context in contexts(hardware):
        by_key = {}
        for strategy in STRATEGIES.values():
            by_key.setdefault(strategy.key, []).extend(strategy.options(context))
        for key, options in by_key.items():
            words = [str(option.value) for option in options]
            assert len(set(words)) == len(words), key
            assert all(word == word.lower() and "," not in word for word in words), key  # As pins are read.
            plain = next(option for option in options if option.unavailable is None)
            assert (plain.when, plain.cost, plain.gives_up, plain.needs) == (When.ALWAYS, 0, "", ()), key
        space = Space(context)
        assert space.plain() == {key: next(iter(offered)) for key, offered in space.offered.items()}


@every_budget
@every_strategy
def test_it_gives_its_reasons_in_words(name, hardware):
    strategy = STRATEGIES[name]
    for context in contexts(hardware):
        space = Space(context)
        others = [space.plain() | {key: value} for key, offered in space.offered.items() for value in offered]
        for option in strategy.options(context):
            conflicts = [strategy.conflict(option.value, recipe) for recipe in others]
            texts = [option.unavailable, option.gives_up or None, option.by_hand or None, *conflicts]
            assert all(is_clause(text) for text in texts if text is not None), texts
            assert bool(option.cost) == bool(option.gives_up), option


@every_budget
@every_strategy
def test_it_looks_only_at_the_keys_before_its_own(name, hardware):
    strategy, space = STRATEGIES[name], Space(contexts(hardware)[0])
    earlier = {other.key for other in STRATEGIES.values() if other.order < strategy.order}
    for recipe in recipes_with(space, name):
        seen = {key: recipe[key] for key in earlier - {"batch_size", strategy.key}}
        option = space.offered[strategy.key][recipe[strategy.key]].option
        assert strategy.conflict(option.value, seen) is None
        assert strategy.when(option, seen) == strategy.when(option, recipe)


@every_budget
@every_strategy
def test_apply_is_pure_and_gives_plain_data(name, hardware):
    strategy = STRATEGIES[name]
    for context in contexts(hardware):
        space = Space(context)
        for recipe in recipes_with(space, name):
            setup, value = space.setup(recipe), recipe[strategy.key]
            before = copy.deepcopy((recipe, setup))
            results = [strategy.apply(value, recipe, setup, context) for _ in range(2)]
            assert results[0] == results[1]
            assert (recipe, setup) == before
            assert Setup(**json.loads(json.dumps(setup.to_dict()))) == setup
            for kind in (type(STRATEGIES[hook]) for hook in setup.hooks):
                assert (kind.prepare, kind.attach) != (Strategy.prepare, Strategy.attach)


@every_budget
@every_strategy
def test_each_available_option_is_in_a_recipe_with_a_setup_of_its_own(name, hardware):
    space = Space(contexts(hardware)[0])
    available = [option for option in STRATEGIES[name].options(space.context) if option.unavailable is None]
    assert len({repr(space.setup(recipe)) for recipe in recipes_with(space, name)}) == len(available)


def setups(space):
    """One for each option of each strategy, without repeats."""
    recipes = [recipe for name in STRATEGIES for recipe in recipes_with(space, name)]
    return {repr(space.setup(recipe)): (recipe, space.setup(recipe)) for recipe in recipes}


@pytest.mark.slow
@every_budget
@apart
def test_the_installed_libraries_accept_every_setup(hardware):
    import peft
    import transformers
    from deepspeed.runtime.config import DeepSpeedConfig

    names = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    for model in (ONE_LAYER, "sequence-classification"):
        space = lab.space(model, BUDGETS[hardware], effective_batch=EFFECTIVE_BATCH)
        for recipe, setup in setups(space).values():
            assert setup.training.keys() <= names, recipe
            # These three are refused where there is no card.
            transformers.TrainingArguments(**setup.training | {"use_cpu": True, "tf32": None, "fp16": False})
            if quantization := setup.model.get("quantization_config"):
                assert (
                    quantization.items() <= transformers.BitsAndBytesConfig(**quantization).to_dict().items()
                )
            if setup.peft is not None:
                assert peft.get_peft_config(dict(setup.peft)).peft_type == setup.peft["peft_type"]
            if setup.deepspeed is not None:
                given = {key: value for key, value in setup.deepspeed.items() if value != "auto"}
                config = DeepSpeedConfig(given | {"train_batch_size": 1})
                assert config.zero_optimization_stage == recipe["zero"]


@pytest.mark.slow
@every_budget
@apart
def test_every_option_dry_runs(hardware):
    budget = BUDGETS[hardware]
    workload = lab.describe(ONE_LAYER, 16).workload
    for recipe, setup in setups(lab.space(ONE_LAYER, budget, effective_batch=EFFECTIVE_BATCH)).values():
        figures = lab.Plan(workload, stand_in(setup), budget).figures()
        assert figures.allocated_bytes > 0 and figures.samples_per_s > 0, recipe
        assert (figures.vram_bytes is None) == (budget.card is None), recipe


def test_every_strategy_loads_with_the_standard_library_alone(repository):
    """As in a command's environment."""
    code = f"from autofit.registry import from_sources; print(*from_sources({sources_of(STRATEGIES)}))"
    ended = subprocess.run([sys.executable, "-S", "-c", code], cwd=repository, capture_output=True, text=True)
    assert ended.stdout.split() == list(STRATEGIES), ended.stderr


@pytest.mark.slow
@apart
def test_a_command_is_offered_the_same_options_and_trains_with_their_hooks(tmp_path):
    import own_training
    from transformers import AutoModelForCausalLM

    from autofit.inject.facts import describe_trainer

    def build():
        model = AutoModelForCausalLM.from_pretrained(tmp_path)
        return own_training.trainer_of(model, own_training.rows(list, 2), {}, tmp_path, num_train_epochs=1)

    def steps_with(setup):
        parts = {name: value for name, value in vars(setup).items() if name != "training"}
        trainer = own_training.with_changes(build, {}, stand_in(setup).training, **parts)
        return trainer.train().global_step

    own_training.llama(num_key_value_heads=1).save_pretrained(tmp_path)
    job = Job(model="model", effective_batch=EFFECTIVE_BATCH)
    by_name = lab.forked(lambda: lab.settle(tmp_path).facts)
    live = lab.forked(lambda: describe_trainer(build())).replace(sums_tokens=True)
    for budget in (lab.card("a100-80gb", gpus=2), lab.CPU):
        named, space = (Space(Context(job, budget, facts, 16)) for facts in (by_name, live))
        assert [list(values) for values in space.offered.values()] == [
            list(values) for values in named.offered.values()
        ]
    with_hooks = {tuple(setup.hooks): setup for _, setup in setups(space).values() if setup.hooks}
    for names, setup in with_hooks.items():
        assert lab.forked(steps_with, setup) == 1, names


@apart
def test_a_strategy_that_only_sets_a_training_argument_changes_the_prediction_or_gets_no_verdict():
    from autofit.errors import Unsupported

    plan = lab.plan(lab.LLAMA | {"vocab_size": 8000}, lab.card("a100"), seq_len=256)

    def allocated(**training):
        return (
            lab.Plan(plan.workload, plan.setup.merge(training=training), plan.budget)
            .figures()
            .allocated_bytes
        )

    plain = allocated()
    for training in (
        {"label_smoothing_factor": 0.1},
        {"optim": "sgd"},
        {"per_device_eval_batch_size": 16},
        {"prediction_loss_only": False, "per_device_eval_batch_size": 8},
    ):
        assert allocated(**training) != plain, training
    for name in ("torch_compile", "no_such_argument"):
        with pytest.raises(Unsupported, match=name):
            allocated(**{name: True})
