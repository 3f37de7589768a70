# JiT-B/16's protocol: 50 steps, the last Euler's and the rest Heun's, with guidance from t = 0.1.
# Its scale is given as 2.9 or 3.0. JiT scores against ImageNet statistics of its own, and this config against ADM's.
# To use JiT's, pass its .npz file as --ref.
ref: imagenet256
num_fid_samples: 50000
labels: balanced
sampler: heun_euler
num_sampling_steps: 50
guidance_interval: [0, 0.9]
cfg_scale: 2.9
