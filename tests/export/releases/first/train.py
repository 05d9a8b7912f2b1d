"""Train with the recipe in this folder: python train.py --data FILE [--max-steps N]

The settings are in training_args.json, and in ds_config.json and peft_config.json where those exist.
Edits to them count; `autofit verify` checks that an edited recipe still fits.
"""

import argparse
import sys
from pathlib import Path

import autofit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="a file, a saved dataset or a Hub dataset")
    parser.add_argument("--eval-data", help="data to evaluate on after training")
    parser.add_argument("--text-column", help="the column to train on")
    parser.add_argument("--max-steps", type=int, help="stop after this many optimizer steps")
    parser.add_argument("--output-dir", help="where checkpoints and the trained model go")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint there")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model's own code run")
    args = parser.parse_args()

    folder = Path(__file__).resolve().parent
    best = autofit.load(folder, text_column=args.text_column, trust_remote_code=args.trust_remote_code).best
    best.launch()  # For several GPUs, this starts the script once for each.

    given = {"eval_dataset": args.eval_data, "max_steps": args.max_steps, "output_dir": args.output_dir}
    trainer = best.trainer(train_dataset=args.data, **{k: v for k, v in given.items() if v is not None})
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()
    metrics = trainer.evaluate() if args.eval_data else None
    if trainer.is_world_process_zero():
        if metrics:
            print(f"eval_loss: {metrics['eval_loss']:.4f}")
        print(f"The trained model is in {trainer.args.output_dir}")


if __name__ == "__main__":
    try:
        main()
    except autofit.AutofitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
