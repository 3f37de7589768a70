# JiT-H/32 in pixels at 512 px, as published. Score it with fid/jit-h-32.
# Published, and unconfirmed at the source: a guided FID-50K of 1.94. Ours differs as jit-h-16 says.
extends: jit-h-16.yaml
model: SiT-H/32
image_size: 512
noise_scale: 2
