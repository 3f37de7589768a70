# Converts a trained model to VCA: --config to-vca --init-from SOURCE. Without --data-path it uses the source's samples.
attention: vca
fit_steps: 500
distil: 1
source_samples: 10000
optimizer: muon
lr_by_width: 0.1
betas: [0.9, 0.95]
lr_schedule: cosine
warmup_steps: 20
max_grad_norm: 1
global_batch_size: 32
max_steps: 10000
time_sampling: uniform
cosine_weight: 0
align_teacher: none
route: false
augment: none
score_samples: 256
val_samples: 512
preview_steps: 10
cfg_scale: 2
