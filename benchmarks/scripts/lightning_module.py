"""python lightning_module.py MODEL DATA OUTPUT: a LightningModule with validation and Lightning's own logger."""

import json
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

name, data, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
texts = [json.loads(line)["text"] for line in Path(data, "sft.jsonl").read_text().splitlines()]


def collate(rows):
    return dict(tokenizer(rows, padding=True, truncation=True, max_length=1024, return_tensors="pt"))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, batch):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    max_epochs=2, precision="bf16-mixed", accumulate_grad_batches=2, default_root_dir=output
)
trainer.fit(Module(), *(DataLoader(rows, 2, collate_fn=collate) for rows in (texts, texts[:16])))
