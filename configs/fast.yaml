# Today's recipes, laid over a SiT's config: --config sit-b-2 --config fast. From size B up it needs vca-gen[dinov2].
time_sampling: logit-normal
model_options: {norm: rms, mlp: swiglu, rope: true, qk_norm: true}
optimizer: muon
lr_by_width: 0.15  # A rate of 2e-4 for B, which is 768 wide.
betas: [0.9, 0.95]
max_grad_norm: 1
align_teacher: auto  # DINOv2-B from size B up. Below that the teacher costs more time than it saves.
align_spatial: true
align_weight: 1
route: true
