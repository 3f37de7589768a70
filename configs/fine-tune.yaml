# Fine-tunes a trained model on a small set, with auto's scores and stopping: --config fine-tune --init-from SOURCE.
extends: auto.yaml
optimizer: adamw
lr_by_width: 0.1  # A rate of 8.7e-5 for XL, near the published 1e-4.
betas: [0.9, 0.95]
lr_schedule: constant
warmup_steps: 20
max_grad_norm: 1
global_batch_size: 32
align_teacher: none
route: false
