# DiT's protocol for its 400K-step table: no guidance, and the ft-mse decoder.
ref: imagenet256
num_fid_samples: 50000
labels: random
sampler: ddpm
num_sampling_steps: 250
cfg_scale: 1
cfg_channels: 3
vae: mse
precision: tf32
