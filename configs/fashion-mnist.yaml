# Fashion-MNIST in pixels, sized for one GPU. On a CPU add --model SiT-Nano/4.
model: SiT-S/2
vae: none
channels: 1
image_size: 28
global_batch_size: 128
max_steps: 4000
lr: 6e-4
lr_schedule: cosine
warmup_steps: 100
max_grad_norm: 1
cfg_scale: 2
