# JiT-L/32 in pixels at 512 px, as published. Score it with fid/jit-l-32.
# Published, and unconfirmed at the source: a guided FID-50K of 2.53. Ours differs as jit-l-16 says.
extends: jit-l-16.yaml
model: SiT-L/32
image_size: 512
noise_scale: 2
