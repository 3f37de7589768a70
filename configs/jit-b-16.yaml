# JiT-B/16 in pixels at 256 px, as published. Score it with fid/jit-b-16.
# Published, and unconfirmed at the source: 131 M parameters, and a guided FID-50K of 3.66.
# Ours differs: it keeps one EMA, where JiT takes the best of 0.9996, 0.9998 and 0.9999.
model: SiT-B/16
attention: softmax
model_options:
  norm: rms
  mlp: swiglu
  rope: true
  qk_norm: true
  learn_sigma: false
  bottleneck: 128
  class_tokens: 32  # They join after a third of the blocks.
vae: none
image_size: 256
prediction: data
time_sampling: logit-normal
logit_mean: -0.8
logit_std: 0.8
global_batch_size: 1024
epochs: 600
lr: 2e-4
betas: [0.9, 0.95]
warmup_steps: 6256  # Five epochs of ImageNet.
ema_decay: 0.9999
flip: true
colour_profiles: false
