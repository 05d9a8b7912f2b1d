"""A user's own script, which the second release fitted as a command."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64 * 16).remainder(60).view(64, 16)]
arguments = TrainingArguments("trained", per_device_train_batch_size=8, max_steps=8, report_to=[])
trainer = Trainer(AutoModelForCausalLM.from_pretrained("example/tiny-gpt2"), arguments, train_dataset=rows)
sizes = []
trainer.model.lm_head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
trainer.train()
trainer.save_model()
print(f"{trainer.state.global_step} steps, and the last micro-batch had {sizes[-1]} samples")
