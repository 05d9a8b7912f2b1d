"""A notebook: the example runs, and the kernel's own memory is told from that of other processes."""

import sys
import warnings
from contextlib import ExitStack

import nbclient
import nbformat
import pytest
import tiny_models
import torch
import transformers
import virtual_card

from autofit.hardware.resolve import resolve
from autofit.job import Job
from autofit.process.snapshot import InMemory
from autofit.result import Candidate
from autofit.setup import Builder
from autofit.sizes import GIB, MIB
from autofit.trial.caller import Caller, room_to_train


@pytest.mark.slow
def test_the_example_ends_in_a_trained_model(repository, tmp_path, monkeypatch):
    notebook = nbformat.read(repository / "examples/notebook.ipynb", 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    folder = tiny_models.save("causal-lm", tmp_path / "distilgpt2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, search, train, use = (cell for cell in notebook.cells if cell.cell_type == "code")
    notebook.cells.append(nbformat.v4.new_code_cell(train.source))
    nbclient.NotebookClient(notebook, startup_timeout=300).execute()
    assert [output.output_type for output in search.outputs] == ["display_data", "execute_result"]
    assert any(output.get("text", "").startswith("the cat is") for output in use.outputs)
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(path) for path in (folder, tmp_path / "trained")
    )
    ids = torch.tensor([[tiny_models.VOCABULARY[word] for word in ("the", "cat", "is", "black")]])
    assert after(ids, labels=ids).loss < 0.9 * before(ids, labels=ids).loss


def target(builder=None, **options):
    with ExitStack() as stack:
        caller = Caller(builder, stack, **options)
        caller.pack(None)
        return resolve(Job(model=""), caller.machine(), runs_trials=False)


def train_a_layer():
    """It leaves 1 GB of weights, as much of gradients, and as much of the optimizer's state."""
    model = torch.nn.Linear(2**14, 2**14, bias=False, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model.weight.grad = torch.empty_like(model.weight)
    optimizer.state[model.weight]["momentum_buffer"] = torch.empty_like(model.weight)
    return model, optimizer


def test_an_earlier_training_counts_as_free_and_makes_way_for_the_next():
    def run():
        first, cells = target(), vars(sys.modules["__main__"])
        best = Candidate(recipe={}, vram_bytes=13 * GIB)
        room_to_train(None, best, first.budget)
        cells["model"], cells["optimizer"] = train_a_layer()
        garbage = [torch.empty(GIB, device="cuda")]
        garbage.append(garbage)
        del garbage
        torch.cuda.set_per_process_memory_fraction(0.6)
        again = target()
        assert again.budget.vram_bytes == first.budget.vram_bytes
        assert torch.cuda.get_per_process_memory_fraction() == 1
        (note,) = again.notes
        assert "holds 3.0 GB of VRAM from an earlier training" in note and "`del model, optimizer`" in note
        room_to_train(None, best.replace(vram_bytes=8 * GIB), first.budget)
        assert cells["model"].weight.is_cuda
        with warnings.catch_warnings(record=True) as said, pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "autofit.trial.caller.store", lambda one, _: torch.empty(one.nbytes(), dtype=torch.uint8)
            )
            warnings.simplefilter("always")
            room_to_train(None, best, first.budget)
        assert "moved from the card" in str(said[0].message)
        assert not cells["model"].weight.is_cuda and torch.cuda.memory_reserved() == 0

    virtual_card.on_card(run)


def test_a_given_model_is_counted_once_and_other_tensors_are_named():
    def run():
        first, cells = target(), vars(sys.modules["__main__"])
        builder = Builder(InMemory(torch.nn.Linear(2**11, 2**11, device="cuda")), None)
        cells["scores"] = torch.empty(GIB, device="cuda")
        beside = target(builder)
        assert beside.budget.vram_bytes == first.budget.vram_bytes - 4 * GIB
        assert beside.notes == ("T4 is also used by this process (4.0 GB, freed by `del scores`).",)
        assert target(builder, frees_all=True).budget.vram_bytes == first.budget.vram_bytes
        # The allocator's cap is over all that the process holds.
        _, cap_bytes = room_to_train(builder, Candidate(recipe={}), beside.budget)
        assert cap_bytes == first.budget.vram_bytes
        with ExitStack() as stack:
            Caller(builder, stack).make_way(on_card=True)
            assert torch.cuda.memory_allocated() < 4 * GIB + MIB
        assert torch.cuda.memory_allocated() > 4 * GIB + 16 * MIB

    virtual_card.on_card(run)


def test_weights_that_made_way_come_back_with_their_values_and_their_views():
    model = torch.nn.Linear(2**10, 2**10)
    view, values = model.weight.detach()[1:], model.weight.detach().clone()
    with pytest.raises(KeyboardInterrupt), ExitStack() as stack:
        Caller(Builder(InMemory(model), None), stack).make_way(on_card=False)
        assert model.weight.untyped_storage().nbytes() == 0
        raise KeyboardInterrupt
    assert torch.equal(model.weight, values)
    assert view.data_ptr() == model.weight[1].data_ptr()
