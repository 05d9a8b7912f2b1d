# gpt2-large runs out of memory on a GTX 1080 Ti at batch 1. Does it take two GPUs?
#   autofit estimate --job configs/gpt2-large-on-11gb.yaml   why plain training does not fit
#   autofit --job configs/gpt2-large-on-11gb.yaml            what does, full fine-tuning included
model: gpt2-large
gpu: GTX 1080 Ti
vram: 11GB
ram: 24GB
