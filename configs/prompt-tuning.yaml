# A frozen BERT takes little memory, and several times that with a 20-token soft prompt. Why?
#   autofit estimate --job configs/prompt-tuning.yaml
model: bert-base-uncased
task: sequence-classification
seq-len: 256
batch-size: 32
method: prompt
gpu: T4
