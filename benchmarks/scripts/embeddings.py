"""python embeddings.py MODEL DATA OUTPUT: sentence-transformers with in-batch negatives."""

import sys

from datasets import load_dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    losses,
)

name, data, output = sys.argv[1:]
model = SentenceTransformer(name)
rows = load_dataset("json", data_files=f"{data}/dpo.jsonl")["train"].select_columns(["prompt", "chosen"])
arguments = SentenceTransformerTrainingArguments(
    output, per_device_train_batch_size=16, bf16=True, max_steps=3, report_to=[]
)
SentenceTransformerTrainer(model, arguments, rows, loss=losses.MultipleNegativesRankingLoss(model)).train()
