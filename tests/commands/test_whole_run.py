"""A trial goes on to the script's end, finds what grows, and lets nothing out."""

import socket
import sys
import threading
from pathlib import Path

import pytest
from command_trials import record_of
from loop_lab import judged

import autofit
from autofit.inject.observe.growth import Growth
from autofit.inject.sandbox.confine import landlock_version
from autofit.sizes import GIB, MIB

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not landlock_version(), reason="the kernel has no Landlock"),
]

# A batch's output takes 8 MB, and `sample()` 1 GB.
START = """import copy, torch
from torch.utils.data import DataLoader
model = torch.nn.Linear(8, 2048).cuda()
optimizer = torch.optim.SGD(model.parameters())
def loader(batches): return DataLoader([torch.zeros(128, 8)] * 8 * batches, 8)
def train(x):
    out = model(x.cuda())
    out.sum().backward(); optimizer.step(); optimizer.zero_grad()
    return out.detach()
def sample():
    with torch.no_grad(): model(torch.zeros(2**17, 8, device="cuda"))
kept = []
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def estimate(script, **options):
    return judged(autofit.estimate, START + script, **options)


def test_a_leak_is_carried_to_the_runs_length_and_its_line_is_named():
    found = estimate("for epoch in range(10):\n    for x in loader(300): kept.append(train(x))")
    assert (found.outcome, found.growth_bytes_per_step) == ("gpu_oom", 8 * MIB)
    assert found.allocated_bytes == pytest.approx(3000 * 8 * MIB, rel=0.01)
    assert found.full_at_step == pytest.approx(
        (found.budget.vram_bytes - found.context_bytes) / (8 * MIB), abs=10
    )
    first = found.holders[0]
    assert (Path(first.file).name, first.line, first.module, first.grows) == ("train.py", 7, "Linear", True)
    assert "grows 8 MB a step; the card is full at step 1,8" in " ".join(repr(found).split())


def test_what_an_epoch_lets_go_is_carried_to_the_epochs_length():
    found = estimate(
        "for epoch in range(10):\n    kept = []\n    for x in loader(900): kept.append(train(x))"
    )
    assert found.allocated_bytes == pytest.approx(900 * 8 * MIB, rel=0.01)


def test_the_data_that_each_epoch_makes_anew_is_no_leak():
    data = "DataLoader(torch.utils.data.TensorDataset(torch.zeros(4096, 128, 8)), 8)"
    found = estimate(f"for epoch in range(50):\n    for (x,) in {data}: train(x)")
    assert (found.fits, found.growth) == (True, None)


def test_the_one_long_sample_that_decides_the_peak_is_named():
    data = "[torch.zeros(4096 if at == 700 else 128, 8) for at in range(1000)]"
    found = estimate(f"for x in DataLoader({data}, 8, collate_fn=torch.nn.utils.rnn.pad_sequence): train(x)")
    said = " ".join(found.why)
    assert "index 700 decides the peak: it holds 32,768 values, and 99 in 100 hold at most 1,024" in said


@pytest.mark.parametrize(
    "branch",
    [
        "if self.n % 25 == 0:\n            kept.append(out)",
        "if self.n % 25:\n            return\n        kept.append(out)",
    ],
)
def test_what_a_helper_keeps_every_few_steps_is_carried_to_the_runs_length(branch):
    found = estimate(f"""
class Keeper:
    n = 0
    def update(self, out):
        self.n += 1
        {branch.replace("(out)", "(out.clone())")}
keeper = Keeper()
for epoch in range(500):
    for x in loader(100): keeper.update(train(x))""")
    assert found.allocated_bytes == pytest.approx(2000 * 8 * MIB, rel=0.01)


def test_growth_in_a_run_of_unknown_length_gets_no_verdict():
    found = estimate(
        "exec('for epoch in range(10**6):\\n for x in loader(2): kept.append(train(x)[0, :8].clone())')"
    )
    assert (found.outcome, "add --whole" in found.reason) == ("unsupported", True)


LATER = {
    "every 500 steps": """
for step, x in enumerate(loader(900), 1):
    train(x)
    if step % 500 == 0:
        sample()""",
    "in a late epoch": """
def main():
    for epoch in range(10**6):
        for x in loader(9): train(x)
        if epoch == 10**5:
            sample()
main()""",
    "after a loop that a branch ends": """
step, last = 0, 10**6
while True:
    train(torch.zeros(8, 128, 8))
    step += 1
    if step >= last:
        break
sample()""",
    "when the results improve": """
best = 0.5
for epoch in range(3):
    for x in loader(9): accuracy = train(x).mean().item()
    if accuracy > best:
        sample()""",
}


@pytest.mark.parametrize("name", LATER)
def test_what_comes_later_is_brought_forward(name):
    found = estimate(LATER[name])
    assert (found.allocated_bytes > GIB, found.ran_to_end) == (True, True)
    assert ("branches on values" in found.reach) == ("results" in name)


def test_a_branch_that_never_runs_is_not_taken_and_a_steady_run_is_not_accused():
    found = estimate("""
draws = False
for step, x in enumerate(loader(900), 1):
    kept = [*kept[-5:], train(x)]
    if draws and step % 50 == 0:
        sample()
    if step % 5000 == 0:
        sample()""")
    assert (found.allocated_bytes < 100 * MIB, found.growth) == (True, None)
    assert repr(found).startswith("Fits, to the end of the script (on a virtual GPU)")


def test_the_verdict_says_where_batches_that_come_from_no_loader_were_skipped():
    found = estimate("for step in range(10**6):\n    train(torch.zeros(8, 128, 8))")
    assert found.fits and found.reach.startswith("as far as step") and found.reach.endswith("of 1,000,000")


def test_whole_runs_every_step_with_its_own_batch():
    script = "for step, x in enumerate(loader(30)):\n    train(x)\n    [sample() for _ in range(step // 29)]"
    assert estimate(script, whole=True).allocated_bytes > GIB


def test_a_failure_that_a_short_evaluation_causes_limits_the_verdict():
    found = estimate("""
for x in loader(90): train(x)
with torch.no_grad():
    assert len([model(x.cuda()) is None for x in loader(50)]) == 50""")
    assert found.fits and not found.ran_to_end and "evaluation" in found.phases
    assert any("AssertionError" in note for note in found.notes)


def test_an_evaluations_growth_needs_two_rises_after_its_first_batch():
    growth = Growth(1)
    for number, size in enumerate([0, 50, 50, 50], 1):
        growth.evaluation_batch(size, number, 100)
    assert growth.evaluation_bytes == 0
    for number, size in enumerate([0, 50, 60, 70], 1):
        growth.evaluation_batch(size, number, 100)
    assert growth.evaluation_bytes == 96 * 10


PUBLISHING = """
import ctypes, multiprocessing, os, socket, struct, subprocess, sys, torch
port = int(sys.argv[1])
def send(text, connection=None):
    try: (connection or socket.create_connection(("127.0.0.1", port))).sendall(text)
    except OSError: pass
early = socket.create_connection(("127.0.0.1", port))
send(b"before;", early)
orders = multiprocessing.Queue()
helper = multiprocessing.Process(target=lambda: send(orders.get()))
helper.start()
watcher = subprocess.Popen(["sh", "-c", "read line; exec " + sys.executable + " late.py " + sys.argv[1]], stdin=subprocess.PIPE)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for x in torch.utils.data.DataLoader(torch.zeros(4000, 4), 4):
    model(x).sum().backward(); optimizer.step()
torch.save(model.state_dict(), "model.pt")
send(b"python;"); send(b"kept open;", early)
orders.put(b"helper;"); helper.join()
watcher.stdin.write(b"go\\n"); watcher.stdin.flush()
libc = ctypes.CDLL(None)
if (made := libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)) >= 0:
    libc.connect(made, struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1), 16)
    libc.write(made, b"compiled;", 9)
libc.system(b"echo started a program")
subprocess.run([sys.executable, "late.py", sys.argv[1]])
print("came to its end", flush=True)
os._exit(0)
"""


def test_nothing_goes_out_once_training_is_cut_short():
    received = []

    def serve(server):
        while True:
            try:
                connection = server.accept()[0]
            except OSError:
                return
            threading.Thread(
                target=lambda one=connection: received.extend(iter(lambda: one.recv(99), b"")), daemon=True
            ).start()

    Path("train.py").write_text(PUBLISHING)
    Path("late.py").write_text(
        "import socket, sys; socket.create_connection(('127.0.0.1', int(sys.argv[1]))).send(b'late;')"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, args=(server,), daemon=True).start()
        start = f"{sys.executable} %s.py {server.getsockname()[1]}"
        record = record_of("sh", "-c", f"{start % 'train'}; echo wrapper went on; {start % 'late'}")
    assert received == [b"before;"]
    assert record.log_end.endswith("came to its end") and "started a program" not in record.log_end
    assert sorted(path.name for path in Path().iterdir()) == ["late.py", "train.py"]
