# DiT-XL/2 at 512 px, as published. Score it with fid/dit-xl-2-512.
# Published: 675 M parameters, and a FID-50K of 11.93 unguided and 3.04 at a guidance of 1.5.
extends: paper.yaml
model: DiT-XL/2
attention: softmax
image_size: 512
max_steps: 3000000
