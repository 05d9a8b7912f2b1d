# GPT-2 774M at 2048 tokens: ZeRO-2 offload is killed for host RAM while VRAM lies idle.
#   autofit --job configs/774m-on-16gb.yaml
#     a full fine-tuning recipe within both budgets
#   autofit estimate --job configs/774m-on-16gb.yaml --config configs/zero2-offload.json
#     where the RAM went, and why other bucket sizes made no difference
model: gpt2-large
set: {n_positions: 2048}
seq-len: 2048
method: full
gpu: V100-16GB
ram: 24GB
