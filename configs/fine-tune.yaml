# Fine-tunes a trained model on a small set, with auto's scores and stopping: --config fine-tune --init-from SOURCE.
extends: auto.yaml
optimizer: muon
lr_by_width: 0.15
betas: [0.9, 0.95]
lr_schedule: constant
warmup_steps: 20
max_grad_norm: 1
global_batch_size: 32
align_teacher: none
route: false
