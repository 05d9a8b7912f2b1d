"""A loop is recognised by what it does, however it looks."""

import pytest
from loop_lab import judged

import autofit
from autofit.sizes import GIB, MIB

pytestmark = pytest.mark.slow

START = """
import torch
from torch import nn
from torch.utils.data import DataLoader
def net(): return nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()
model, rows = net(), [torch.zeros(64, 8)] * 4096
"""
ADAM = "optimizer = torch.optim.AdamW(model.parameters())\n"
STEP = "optimizer.step(); optimizer.zero_grad()"
EVALUATION = """
    with torch.no_grad():
        for x in wrap(DataLoader(list(rows), 1024)): model(x.cuda())
"""
AHEAD = """
def wrap(loader):
    held = None
    for x in loader:
        if held is not None: yield held
        held = x.cuda()
    yield held
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def estimate(script):
    return judged(autofit.estimate, START + script)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_evaluation_is_reached_behind_a_loader_that_reads_ahead(accumulation):
    found = estimate(f"""{ADAM}{AHEAD}
for epoch in range(3):
    for at, x in enumerate(wrap(DataLoader(rows, 32)), 1):
        model(x).sum().backward()
        if at % {accumulation} == 0: {STEP}{EVALUATION}""")
    assert (found.recipe["batch_size"], found.recipe["grad_accum"]) == (32, accumulation)
    assert found.phases["evaluation"].allocated_bytes == pytest.approx(2 * GIB, rel=0.02)


LOOPS = {
    "a transform that is a module": (
        32,
        1,
        f"""{ADAM}
class Rows(list):
    def __getitem__(self, at): return nn.Identity()(rows[at])
for x in DataLoader(Rows(rows), 32): model(x.cuda()).sum().backward(); {STEP}""",
    ),
    "a subclass of the loader, made before the optimizer": (
        16,
        1,
        f"""
class Own(DataLoader):
    def __init__(self, *args, **kwargs): super().__init__(*args, **kwargs); self.kept = super().__iter__()
    def __iter__(self):
        for _ in range(len(self)): yield next(self.kept)
loader = Own(rows, 16, collate_fn=lambda some: (torch.zeros(67, 4), torch.stack(some)))
{ADAM}
for boxes, x in loader: model(x.cuda()).sum().backward(); {STEP}""",
    ),
    "steps inside the backward pass": (
        16,
        1,
        """
optimizers = {weight: torch.optim.AdamW([weight]) for weight in model.parameters()}
def update(weight): optimizers[weight].step(); optimizers[weight].zero_grad()
for weight in optimizers: weight.register_post_accumulate_grad_hook(update)
for x in DataLoader(rows, 16): model(x.cuda()).sum().backward()""",
    ),
    "no module is called": (
        16,
        2,
        f"""{ADAM}
for at, x in enumerate(DataLoader(rows, 16)):
    (x.cuda() @ model[0].weight.T).sum().backward()
    if at % 2: {STEP}""",
    ),
    "no optimizer": (
        20,
        1,
        """
for step in range(100):
    model.zero_grad()
    model(torch.zeros(20, 8, device="cuda")).sum().backward()
    for weight in model.parameters(): weight.data.add_(weight.grad, alpha=-0.1)""",
    ),
    "a GAN": (
        16,
        1,
        f"""{ADAM}
critic = net(); other = torch.optim.Adam(critic.parameters())
for x in DataLoader(rows, 16):
    critic(x.cuda()).sum().backward()
    fake = model(x.cuda())
    critic(fake.detach()).sum().backward(); other.step(); other.zero_grad()
    critic(fake).sum().backward(); {STEP}""",
    ),
    "a batch that it cuts by itself": (
        8,
        4,
        f"""{ADAM}
for x in DataLoader(rows, 32):
    for part in x.cuda().split(8): model(part).sum().backward()
    {STEP}""",
    ),
    "a step in a CUDA graph": (
        16,
        1,
        """
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
x, graph = torch.zeros(16, 64, 8, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3): optimizer.zero_grad(); model(x).sum().backward(); optimizer.step()
optimizer.zero_grad()
with torch.cuda.graph(graph): model(x).sum().backward(); optimizer.step()
while True: graph.replay()""",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_loop_gets_a_verdict_with_its_own_batch(name):
    *batch, script = LOOPS[name]
    found = estimate(script)
    assert (found.outcome, found.recipe["batch_size"], found.recipe["grad_accum"]) == ("fits", *batch)
    assert found.samples_per_s > 0


def test_a_second_model_that_trains_every_fifth_step_is_counted():
    found = estimate(f"""{ADAM}
large = nn.Linear(4096, 4096).cuda(); other = torch.optim.Adam(large.parameters())
for at, x in enumerate(DataLoader(rows, 4), 1):
    model(x.cuda()).sum().backward(); {STEP}
    if at % 5 == 0: large(torch.zeros(4, 4096).cuda()).sum().backward(); other.step()""")
    assert found.allocated_bytes > 4 * 64 * MIB


def test_a_script_that_resets_torchs_peaks_does_not_hide_them():
    found = estimate(f"""{ADAM}
for x in DataLoader(rows, 512):
    model(x.cuda()).sum().backward(); {STEP}
    torch.cuda.empty_cache(); torch.cuda.reset_peak_memory_stats()""")
    assert found.vram_bytes > found.allocated_bytes > GIB


def test_inputs_keep_their_values_on_the_virtual_gpu():
    found = estimate(f"""{ADAM}
table = torch.from_numpy(__import__("numpy").random.rand(10**6, 2).astype("float32"))
for x in DataLoader(rows, 4):
    low = table[torch.arange(3000)].cuda()
    boxes = torch.cat([low, low + 1], 1) * 2
    assert not (boxes[:, 2:] <= boxes[:, :2]).any() and low.any()
    model(x.cuda()).sum().backward(); {STEP}""")
    assert found.outcome == "fits"


def test_a_failure_that_the_virtual_gpu_may_have_caused_says_so():
    with pytest.raises(autofit.AutofitError, match=r"(?s)virtual GPU may be the cause.*AssertionError"):
        estimate(f"""{ADAM}
output = model(torch.ones(64, 64, 8, device="cuda"))
assert output.abs().max() > 0""")
