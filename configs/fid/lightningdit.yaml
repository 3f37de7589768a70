# LightningDiT's unguided protocol: Euler over 250 points, with a time shift in sampling only.
ref: imagenet256
num_fid_samples: 50000
labels: random
sampler: euler
num_sampling_steps: 249
time_shift: 3.3333
cfg_scale: 1
cfg_channels: 3
precision: tf32
