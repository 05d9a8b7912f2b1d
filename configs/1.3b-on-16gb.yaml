# "And 1.3B?" Full fine-tuning on the same machine takes several strategies together.
#   autofit --job configs/1.3b-on-16gb.yaml
# GPT-2's architecture at GPT-3 XL's size. For GPT-Neo, use EleutherAI/gpt-neo-1.3B and drop `set`.
model: gpt2-large
set: {n_positions: 2048, n_embd: 2048, n_layer: 24, n_head: 16}
seq-len: 2048
method: full
gpu: V100-16GB
ram: 24GB
