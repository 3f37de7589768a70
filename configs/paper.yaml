# What the papers' ImageNet 256 runs share. Add --data-path, and --attention softmax for the baseline.
global_batch_size: 256
max_steps: 400000
lr: 1e-4
ema_decay: 0.9999
flip: true
colour_profiles: false
attention: vca
attention_options:
  vca: {pool: [8, 8]}
