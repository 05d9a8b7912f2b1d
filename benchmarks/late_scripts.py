"""Scripts whose peak comes late, and steady ones that look as if it might. A line marked `# grows` is to be named."""

_START = """
import collections, copy, math, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
def net(): return nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 2048)).cuda()
def loader(count, size=8): return DataLoader(TensorDataset(torch.zeros(count, 128, 256)), size)
model = net()
optimizer = torch.optim.AdamW(model.parameters())
def train(x):
    out = model(x.cuda())  # grows
    loss = out.square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    return out, loss
def sample(rows=512):
    with torch.no_grad(): return model(torch.zeros(rows, 128, 256, device="cuda"))
"""
_TRAINER = """
import torch, transformers
config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=32000)
model = transformers.GPT2LMHeadModel(config)
def rows(count, length=128): return [{"input_ids": [5] * length, "labels": [5] * length}] * count
def trainer(data, kind=transformers.Trainer, callbacks=(), **settings):
    settings = {"save_strategy": "no", "num_train_epochs": 1, "disable_tqdm": True, **settings}
    return kind(model, transformers.TrainingArguments("out", **settings), train_dataset=data, callbacks=list(callbacks))
"""

_LATE = {
    "outputs are kept": """
kept = []
for (x,) in loader(1600): kept.append(train(x)[0].detach())""",
    "outputs are kept for an epoch": """
for epoch in range(5):
    kept = []
    for (x,) in loader(800): kept.append(train(x)[0].detach())""",
    "a copy is kept after each epoch": """
history = []
for epoch in range(60):
    for (x,) in loader(40): train(x)
    history.append(copy.deepcopy(model.state_dict()))  # grows""",
    "samples are kept every 20 steps": """
gallery = []
def draw():
    with torch.no_grad(): return model(torch.zeros(64, 128, 256, device="cuda"))  # grows
for step, (x,) in enumerate(loader(3200), 1):
    train(x)
    if step % 20 == 0:
        gallery.append(draw())""",
    "an evaluation keeps its graphs": """
for epoch in range(2):
    model.train()
    for (x,) in loader(80): train(x)
    model.eval()
    total = 0
    for (x,) in loader(400): total = total + model(x.cuda()).square().mean()  # grows""",
    "an evaluation keeps its outputs": """
for (x,) in loader(80): train(x)
with torch.no_grad():
    outputs = [model(x.cuda()) for (x,) in loader(1200)]  # grows""",
    "a large evaluation every 150 steps, in a function": """
class Settings: evaluate_every, steps = 150, 400
def main(args):
    step = 0
    while True:
        train(torch.zeros(8, 128, 256))
        step += 1
        if step % args.evaluate_every == 0:
            sample()
        if step >= args.steps:
            break
main(Settings)""",
    "samples every tenth epoch": """
for epoch in range(30):
    for (x,) in loader(80): train(x)
    if (epoch + 1) % 10 == 0:
        sample()""",
    "layers are unfrozen in epoch 20": """
body = nn.Linear(2048, 16384).cuda().requires_grad_(False)
model.append(body)
for epoch in range(25):
    if epoch == 20:
        body.requires_grad_(True)
        optimizer.add_param_group({"params": body.parameters()})
    for (x,) in loader(40, 2): train(x)""",
    "a second stage has larger batches": """
for size in (4, 256):
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(3):
        for (x,) in loader(1024, size): train(x)""",
    "a test follows a loop with no loader": """
for step in range(600):
    train(torch.zeros(8, 128, 256))
sample()""",
    "the collator reads the files": """
import pathlib
for at in range(64): pathlib.Path(f"{at:02}.txt").write_text("x" * (8192 if at == 41 else 64 + at))
def read(names): return torch.zeros(len(names), max(len(open(name).read()) for name in names), 256)
for x in DataLoader([f"{at:02}.txt" for at in range(64)], 4, collate_fn=read): train(x)""",
    "the best model is copied": """
best = -1.0
model.append(nn.Linear(2048, 32768).cuda().requires_grad_(False))
for epoch in range(6):
    for (x,) in loader(16, 1): _, loss = train(x)
    score = loss.item() + max(epoch - 3, 0)
    if score > best:
        best, state = score, copy.deepcopy(model.state_dict())""",
}
_LATE_TRAINERS = {
    "a callback generates every 100 steps": """
class Sample(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step % 100 == 0:
            with torch.no_grad(): model(torch.ones(16, 1024, dtype=torch.long, device="cuda"))
trainer(rows(1200), callbacks=[Sample()]).train()""",
    "a loss keeps its logits under accumulation": """
kept = []
class Keeping(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        out = model(**inputs)
        kept.append(out.logits[:, :8].detach().clone())  # grows
        return out.loss
trainer(rows(1600), Keeping, gradient_accumulation_steps=8).train()""",
}
_STEADY = {
    "plain": """
for epoch in range(5):
    for (x,) in loader(400): train(x)""",
    "losses are kept as numbers": """
losses = []
for (x,) in loader(1600): losses.append(train(x)[1].item())""",
    "losses are kept as tensors": """
losses = []
for (x,) in loader(1600): losses.append(train(x)[1].detach())""",
    "a bounded queue": """
recent = collections.deque(maxlen=20)
for (x,) in loader(3200): recent.append(train(x)[0].detach())""",
    "a long bounded queue": """
recent = collections.deque(maxlen=300)
for (x,) in loader(4800): recent.append(train(x)[0][:1].detach().clone())""",
    "a list that is trimmed": """
recent = []
for (x,) in loader(3200): recent = [*recent[-9:], train(x)[0].detach()]""",
    "a list that is emptied every 16 steps": """
kept = []
for step, (x,) in enumerate(loader(3200), 1):
    kept.append(train(x)[0].detach())
    if step % 16 == 0:
        kept.clear()""",
    "an average of the weights": """
average = copy.deepcopy(model).requires_grad_(False)
for (x,) in loader(800):
    train(x)
    for old, new in zip(average.parameters(), model.parameters()): old.lerp_(new.detach(), 0.01)""",
    "a switch turns the samples off": """
draws = False
for step, (x,) in enumerate(loader(1600), 1):
    train(x)
    if draws and step % 50 == 0:
        sample()""",
    "samples would come after the run's end": """
for step, (x,) in enumerate(loader(800), 1):
    train(x)
    if step % 5000 == 0:
        sample()""",
    "the last samples replace those before": """
for step, (x,) in enumerate(loader(2400), 1):
    train(x)
    if step % 25 == 0:
        latest = sample(16)""",
    "an evaluation sums numbers": """
for epoch in range(4):
    for (x,) in loader(80): train(x)
    with torch.no_grad():
        total = sum(model(x.cuda()).mean().item() for (x,) in loader(800))
    torch.save(model.state_dict(), f"{epoch}.pt")""",
    "a loss that is not finite ends it": """
for step, (x,) in enumerate(loader(800)):
    _, loss = train(x)
    if not math.isfinite(loss.item()) or loss.item() > 100:
        raise SystemExit("diverged")
    if step % 10 == 0:
        print(step, loss.item())""",
}
_STEADY_TRAINERS = {
    "a Trainer of three epochs": "trainer(rows(400), num_train_epochs=3).train()",
    "a Trainer that accumulates and saves": """
made = trainer(rows(1200), gradient_accumulation_steps=4)
made.train()
made.save_model()""",
}


def _whole(loops: dict[str, str], trainers: dict[str, str]) -> dict[str, str]:
    return {name: _START + text for name, text in loops.items()} | {
        name: _TRAINER + text for name, text in trainers.items()
    }


LATE, STEADY = _whole(_LATE, _LATE_TRAINERS), _whole(_STEADY, _STEADY_TRAINERS)
