"""Config files: Trainer's, DeepSpeed's and those of the training frameworks."""
