# LoRA on bert-base still takes tens of GB at batch 64. Why?
#   autofit estimate --job configs/lora-saves-little.yaml
model: bert-base-uncased
task: sequence-classification
seq-len: 512
batch-size: 64
method: lora
lora-rank: 16
attention: eager  # The kernel of the time. Drop this line to see today's.
gpu: A100-80GB
