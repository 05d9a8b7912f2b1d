"""python plain_loop.py MODEL DATA OUTPUT: a loop of its own. Under torchrun it shards the model with FSDP2."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

name, data, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
texts = [json.loads(line)["text"] for line in Path(data, "sft.jsonl").read_text().splitlines()]
loader = DataLoader(
    texts,
    batch_size=2,
    shuffle=True,
    collate_fn=lambda rows: tokenizer(
        rows, padding=True, truncation=True, max_length=1024, return_tensors="pt"
    ),
)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, use_cache=False).train()
if "RANK" in os.environ:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    for module in (*model.model.layers, model):
        fully_shard(module)
else:
    model.cuda()
optimizer = torch.optim.AdamW(model.parameters())


def loss_of(batch):
    return model(**batch.to("cuda"), labels=batch["input_ids"]).loss


for batch in loader:
    loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    print(sum(loss_of(batch).item() for batch in loader))
Path(output).mkdir(exist_ok=True)
torch.save(model.state_dict(), f"{output}/model-{os.environ.get('RANK', 0)}.pt")
