"""Train with the recipe in this folder: python train.py --data FILE

The settings are in training_args.json, and in ds_config.json and peft_config.json where those exist.
Edits to them count; `autofit verify` checks that an edited recipe still fits.
"""

import argparse
import sys
from pathlib import Path

import autofit
from autofit import training

# TrainingArguments, for where neither a flag nor training_args.json says. Both are shares of the run.
DEFAULTS = {"warmup_steps": 0.03, "eval_steps": 0.1}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flag, count, number = parser.add_argument, training.count, training.number
    flag("--data", required=True, help="a file, a pattern, a folder or a Hub dataset")
    held_out = parser.add_mutually_exclusive_group().add_argument
    held_out("--eval-data", help="data to evaluate on")
    held_out("--eval-split", type=number, help="hold out this share or count of --data (default: its validation split, or 5%%)")
    flag("--text-column", help="the column to train on")
    flag("--loss-on", choices=["assistant", "all"], help="the tokens of a dialogue to score (default: assistant)")
    flag("--language", help="for speech, the language that is spoken (default: the search's)")
    flag("--epochs", type=number, help="passes over the data (default: 3)")
    flag("--max-steps", type=count, help="optimizer steps, in place of --epochs")
    flag("--lr", type=number, help="the highest learning rate")
    flag("--warmup", type=number, help="the share or count of steps to warm up for (default: 3%%)")
    flag("--output-dir", help="where checkpoints and the trained model go")
    flag("--save-minutes", type=number, default=15, help="the time between checkpoints (default: 15)")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier("--resume", action="store_true", help="go on from the last checkpoint there, if there is one")
    earlier("--overwrite", action="store_true", help="delete the model and the checkpoints that are there")
    flag("--merge", action="store_true", help="also save the model with its LoRA adapter merged in")
    flag("--report-to", type=training.trackers, help="such as tensorboard or wandb, split by commas")
    flag("--trust-remote-code", action="store_true", help="let the model's own code run")
    return parser.parse_args()


def main() -> None:
    args = parse()
    result = autofit.load(
        Path(__file__).resolve().parent,
        text_column=args.text_column,
        loss_on=args.loss_on,
        language=args.language,
        trust_remote_code=args.trust_remote_code,
    )
    best = result.best
    best.launch()  # For several GPUs, this starts the script once for each.

    flags = {
        "num_train_epochs": args.epochs,
        "max_steps": args.max_steps or (-1 if args.epochs else None),
        "learning_rate": args.lr,
        "warmup_steps": args.warmup,
        "output_dir": args.output_dir,
        "report_to": args.report_to,
    }
    settings = {name: value for name, value in DEFAULTS.items() if name not in result.setup.training}
    settings |= {name: value for name, value in flags.items() if value is not None}
    trainer = best.trainer(
        train_dataset=args.data, eval_dataset=args.eval_data or (), overwrite=args.overwrite, **settings
    )

    run = training.Training(result, trainer, eval_split=args.eval_split, resume=args.resume, merge=args.merge)
    run.say(run.plan())
    run.train(save_minutes=args.save_minutes)  # On SIGTERM or Ctrl-C it finishes the step, saves and exits.
    run.save()


if __name__ == "__main__":
    try:
        main()
    except autofit.AutofitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
