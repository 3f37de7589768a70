# SiT-XL/2 with REPA, as published. Score it with fid/repa. It needs vca-gen[dinov2].
# Published: 675 M parameters, and an unguided FID-50K of 7.9 at 400K steps.
# After 4M steps it scores 1.42 under fid/repa-guided.
# Ours differs: time runs as SiT's does, and the default precision is bf16 where REPA has fp16.
extends: paper.yaml
model: SiT-XL/2
attention: softmax
model_options: {learn_sigma: false}
align_teacher: dinov2  # Aligned after block 8, which is the default at this depth.
align_weight: 0.5
max_grad_norm: 1
flip: false
