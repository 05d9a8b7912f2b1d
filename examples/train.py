"""An ordinary Trainer script that knows nothing of autofit. It fine-tunes GPT-2 on this project's manual."""

from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

MODEL, LENGTH = "openai-community/gpt2", 1024

tokenizer = AutoTokenizer.from_pretrained(MODEL)
pages = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
ids = tokenizer("".join(page.read_text("utf-8") for page in pages), verbose=False)["input_ids"]
blocks = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(MODEL),
    TrainingArguments("trained", per_device_train_batch_size=16, num_train_epochs=3),
    data_collator=default_data_collator,
    train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
)
trainer.train()
trainer.save_model()
