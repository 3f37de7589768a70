# SiT-XL/2 at 512 px, as published. Score it with fid/sit-xl-2-512.
# Published: 675 M parameters, and a FID-50K of 2.62 with guidance.
extends: paper.yaml
model: SiT-XL/2
attention: softmax
image_size: 512
max_steps: 3000000
