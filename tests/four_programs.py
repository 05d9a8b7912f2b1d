"""One small job, as each of the four kinds of program, and as a Trainer that is already built. As a script, this file is the command.

A program is searched, exported, and then trained as its user would. Each such training leaves a report.
"""

import json
import sys
from pathlib import Path

BATCH, STEPS = 8, 3


def save_model(folder, vocabulary, broken=False):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocabulary, pad_token_id=0, **sizes)
    )
    if broken:
        model.model.norm.weight.data.fill_(torch.nan)
    model.save_pretrained(folder)


def rows(length):
    """The samples differ in how many of their tokens are scored, and the last batch is short."""
    texts = [[3 + (7 * row + 3 * at) % 50 for at in range(length)] for row in range(BATCH * STEPS - 3)]
    return [
        {"input_ids": ids, "labels": [-100] * (1 + row % 5) + ids[1 + row % 5 :]}
        for row, ids in enumerate(texts)
    ]


def arguments(on_card):
    import transformers

    return transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=1e-2,
        lr_scheduler_type="cosine",
        adam_epsilon=0.1,  # So that a gradient's size shows in the weights.
        logging_steps=1,
        save_steps=2,
        disable_tqdm=True,
        use_cpu=not on_card,
    )


def collate(rows):
    import transformers

    return transformers.default_data_collator(rows)


def report(trainer):
    """Trains, and tells what came of it."""
    import torch

    passes, model = [], getattr(trainer.model, "model", trainer.model)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: passes.append(len(inputs[0])) if torch.is_grad_enabled() else None
    )
    trainer.train()
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    found = {name: [entry[name] for entry in log] for name in ("loss", "grad_norm", "learning_rate")}
    if trainer.args.device.type == "cuda":
        return {"passes": passes, "reserved_bytes": torch.cuda.max_memory_reserved()}
    weights = torch.cat([weight.detach().flatten() for weight in trainer.model.parameters()])
    return {"passes": passes, "weights": weights.tolist(), **found}


class Program:
    def __init__(self, length, on_card):
        self.length, self.on_card, self.model = length, on_card, Path("model").absolute()

    def load_model(self):
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(self.model)

    def build(self):
        import transformers

        return transformers.Trainer(self.load_model(), arguments(self.on_card), collate, rows(self.length))


class Name(Program):
    def search(self, **options):
        import autofit

        return autofit.find(self.model, args=arguments(False), seq_len=self.length, **options)

    def train(self, export):
        import autofit

        return report(autofit.load(export).best.trainer(train_dataset=rows(self.length)))


class Module(Program):
    def search(self, **options):
        import autofit

        def batch(size, length):
            return collate((rows(length) * size)[:size])

        return autofit.find(
            self.load_model, batch=batch, args=arguments(False), seq_len=self.length, **options
        )

    def train(self, export):
        import autofit

        best = autofit.load(export, self.load_model).best
        return report(best.trainer(train_dataset=rows(self.length), data_collator=collate))


class Function(Program):
    def search(self, **options):
        import autofit

        return autofit.find(self.build, **options)

    def train(self, export):
        import autofit

        return report(autofit.load(export, self.build).best.trainer())


class Built(Program):
    def search(self, **options):
        import autofit

        return autofit.find(self.build(), **options)

    def train(self, export):
        import autofit

        return report(autofit.load(export, self.build()).best.trainer())


class Command(Program):
    def search(self, **options):
        import autofit

        return autofit.find(
            command=[sys.executable, __file__, str(self.length), str(self.on_card)], **options
        )

    def train(self, export):
        import subprocess

        subprocess.run([sys.executable, "-m", "autofit", "run", export], check=True)
        return json.loads(Path("report.json").read_text())


KINDS = {"name": Name, "module": Module, "function": Function, "command": Command}
# It takes a function's path, so one test is enough for it.
SEARCHED = {**KINDS, "trainer": Built}

if __name__ == "__main__":
    Path("report.json").write_text(
        json.dumps(report(Program(int(sys.argv[1]), sys.argv[2] == "True").build()))
    )
