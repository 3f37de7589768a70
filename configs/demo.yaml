# The demo's model, for 8 x 8 digits on a CPU.
model: SiT-Nano/2
vae: none
channels: 1
image_size: 8
global_batch_size: 64
max_steps: 1000
lr: 3e-3
lr_schedule: cosine
warmup_steps: 30
log_every: 25
cfg_scale: 2
num_workers: 1
