# SiT-B/2 with REPA, as published. Score it with fid/repa. It needs vca-gen[dinov2].
# Published: 130 M parameters, and an unguided FID-50K of 24.4 at 400K steps.
# Ours differs: time runs as SiT's does, and the default precision is bf16 where REPA has fp16.
extends: paper.yaml
model: SiT-B/2
attention: softmax
model_options: {learn_sigma: false}
align_teacher: dinov2  # Aligned after block 4, which is the default at this depth.
align_weight: 0.5
max_grad_norm: 1
flip: false
