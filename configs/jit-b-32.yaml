# JiT-B/32 in pixels at 512 px, as published. Score it with fid/jit-b-32.
# Published, and unconfirmed at the source: a guided FID-50K of 4.02. Ours differs as jit-b-16 says.
extends: jit-b-16.yaml
model: SiT-B/32
image_size: 512
noise_scale: 2
