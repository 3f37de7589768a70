# JiT-B/16's protocol: 50 Heun steps, with guidance from t = 0.1.
# Its scale is given as 2.9 or 3.0. Whether its last step is Heun's, as ours is, is unconfirmed.
ref: imagenet256
num_fid_samples: 50000
labels: balanced
sampler: heun
num_sampling_steps: 50
guidance_interval: [0, 0.9]
cfg_scale: 2.9
