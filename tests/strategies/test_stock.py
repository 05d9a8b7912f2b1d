"""Which recipes need code, what --stock leaves of them, and that its printed lines are enough."""

import pytest
import strategy_lab as lab
from strategy_lab import apart

from autofit.errors import BadInput
from autofit.export.folder import recipe_files
from autofit.facts import ModelFacts
from autofit.job import make_job
from autofit.plugin import Context, When
from autofit.report import words
from autofit.result import SearchResult
from autofit.search.space import Space

CAUSAL = ModelFacts(
    parameters=10**9,
    hidden_size=2048,
    supports_checkpointing=True,
    checkpointing_keywords=("every_n_layers", "offload"),
    attention_kernels=("eager", "sdpa"),
    peft_task="CAUSAL_LM",
    task="causal-lm",
    has_layers=True,
    grouped_heads=True,
    only_attends=True,
)
CLASSIFIER = CAUSAL.replace(peft_task="SEQ_CLS", task="sequence-classification", new_head=True)


def space(facts=CAUSAL, card="4090", gpus=1, **options):
    return Space(Context(make_job("model", options), lab.card(card, gpus=gpus), facts))


def plain_setup(*args, **options):
    recipes = space(*args, **options)
    return recipes.setup(recipes.plain())


@pytest.mark.parametrize(
    ("pins", "needs_code"),
    [
        ({"method": "qlora", "precision": "bf16"}, False),
        ({"method": "prompt", "precision": "fp16"}, False),
        ({"method": "lora", "precision": "bf16", "lora_cast": "always"}, False),
        ({"zero": 3, "checkpointing": "offload"}, False),
        ({"zero": 2, "offload": "optimizer"}, True),
        ({"offload": "optimizer"}, True),
        ({"method": "lora", "precision": "bf16"}, True),
        ({"loss": "chunked"}, True),
        ({"allocator": "expandable"}, True),
        ({"fsdp": "offload"}, True),
    ],
    ids=str,
)
def test_a_recipe_needs_code_only_for_what_no_config_says(pins, needs_code):
    recipes = space(pin=pins)
    recipe = recipes.plain()
    assert recipes.setup(recipe).needs_code == recipes.blank(recipe).needs_code == needs_code


def test_lora_is_searched_with_pefts_own_cast_where_that_differs():
    usual = [recipe for recipe, when in space().grid("lora") if when == When.ALWAYS]
    casts = {(recipe["precision"], recipe["lora_cast"]) for recipe in usual}
    assert casts == {("fp32", "needed"), ("bf16", "needed"), ("bf16", "always")}


@pytest.mark.parametrize("facts", [CAUSAL, CLASSIFIER, CAUSAL.replace(vision_tower=("visual",))])
def test_stock_keeps_every_method_and_fsdp_with_no_code(facts):
    recipes = space(facts, gpus=2, stock=True, checkpointing="off", precision="bf16", zero=0)
    grids = recipes.grids()
    assert list(grids) == ["full", "lora", "qlora"]
    for grid in grids.values():
        assert "shard" in {recipe["fsdp"] for recipe, _ in grid}
        assert not any(recipes.setup({**recipe, "batch_size": 1}).needs_code for recipe, _ in grid)


def test_with_stock_a_head_that_trains_gets_fp32_from_loading():
    pins = {"method": "lora", "precision": "fp16", "stock": True}
    assert [plain_setup(facts, **pins).model["dtype"] for facts in (CAUSAL, CLASSIFIER)] == [
        "float16",
        "float32",
    ]


@pytest.mark.parametrize("ask", [Space.plain, Space.grids])
def test_a_pin_that_needs_code_is_refused(ask):
    with pytest.raises(BadInput, match=r"--stock --loss chunked.*the chunked loss; leave out --stock"):
        ask(space(stock=True, loss="chunked", method="qlora", zero=0))


def test_the_arguments_have_the_names_that_transformers_4_knows_too():
    for value in ("off", "full"):
        names = plain_setup(checkpointing=value).training.keys()
        assert "gradient_checkpointing" in names
        assert not names & {"use_cache", "activation_checkpointing", "activation_checkpointing_kwargs"}


def test_the_worst_batch_has_no_padding_where_that_falls_back_to_the_quadratic_kernel(monkeypatch):
    monkeypatch.setattr("autofit.strategies.repeat_kv.torch_version", lambda: (2, 13))
    assert not plain_setup(card="t4", precision="fp16").pads
    assert not plain_setup(precision="fp32").pads
    assert plain_setup(card="t4", precision="fp16", pin={"repeat_kv": "on"}).pads
    assert plain_setup(precision="bf16").pads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "method"),
    [("causal-lm", "lora"), ("sequence-classification", "lora"), ("masked-lm", "full"), ("seq2seq", "lora")],
)
@apart
def test_the_printed_lines_give_the_gradient_of_one_whole_batch(task, method, tmp_path):
    import torch
    import transformers

    description, folder = lab.describe(task, 16), tmp_path / "it's out"
    job = make_job("model", {"method": method, "batch_size": 2, "effective_batch": 4, "stock": True})
    recipes = Space(Context(job, lab.CPU, description.facts))
    best, setup = recipes.blank(recipes.plain()), recipes.setup(recipes.plain())
    result = SearchResult(
        budget=lab.CPU, workload=description.workload, best=best, candidates=[], setup=setup
    )
    folder.mkdir()
    for name, text in recipe_files(result).items():
        (folder / name).write_text(text)
    code = "\n".join(words.own_script(result, str(folder)).code)
    assert "import autofit" not in code and "recipe" not in code
    exec(code, names := {})
    model, args, gradients = names["model"], names["args"], []
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    ids = torch.arange(5, 37).reshape(4, 8)
    labels = ids.masked_fill(torch.arange(8) > torch.tensor([[1], [2], [5], [7]]), -100)
    labels[:, 0] = -100  # Trainer would count it for GPT-2, which does not score it.
    whole = {"input_ids": ids, "labels": ids[:, 0] // 8 % 2 if task == "sequence-classification" else labels}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    wanted = torch.autograd.grad(model.eval()(**whole).loss, trained)

    class Keep(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradients.extend(weight.grad.clone() for weight in trained)

    vars(args).update(max_steps=1, max_grad_norm=0, save_strategy="no", output_dir=str(tmp_path))
    rows = [{name: values[at] for name, values in whole.items()} for at in range(4)]
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[Keep()]).train()
    torch.testing.assert_close(gradients, list(wanted), rtol=1e-3, atol=1e-6)


@apart
def test_a_padded_batchs_mask_is_counted():
    length, plan = 512, lab.plan(lab.LLAMA, lab.card("4090"), seq_len=512, batch_size=4, precision="bf16")
    padded, unpadded = (
        lab.Plan(plan.workload, plan.setup.replace(pads=pads), plan.budget).figures()
        for pads in (True, False)
    )
    mask_bytes = lab.LLAMA["num_hidden_layers"] * 4 * length**2 * 2
    assert padded.allocated_bytes - unpadded.allocated_bytes == pytest.approx(mask_bytes, rel=0.1)


@apart
def test_one_rows_padding_gets_no_mask_where_the_loss_stays():
    from unittest import mock

    import own_training
    import torch

    from autofit.inject.one_row import drop_padding_mask

    model, ids = own_training.llama(), torch.tensor([[5, 6, 7, 8, 9]])

    def run(mask, labels):
        attention = torch.nn.functional.scaled_dot_product_attention
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attention) as spy:
            loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
        return loss.item(), spy.call_args.kwargs["attn_mask"] is not None

    right, left = torch.tensor([[1, 1, 1, 0, 0]]), torch.tensor([[0, 0, 1, 1, 1]])
    cases = [
        (right, ids.masked_fill(right == 0, -100)),
        (right, ids),
        (left, ids.masked_fill(left == 0, -100)),
    ]
    before = [run(*case) for case in cases]
    drop_padding_mask(model)
    assert run(*cases[0]) == (pytest.approx(before[0][0]), False)
    with pytest.warns(UserWarning, match="needs a mask"):
        assert [run(*case) for case in cases[1:]] == before[1:]
