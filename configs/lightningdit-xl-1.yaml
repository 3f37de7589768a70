# LightningDiT-XL/1 on VA-VAE latents, as published for 64 epochs. Score it with fid/lightningdit.
# Published: 675 M parameters, and a FID-50K of 5.14 unguided and 2.11 under fid/lightningdit-guided.
# Ours differs: the VAE is REPA-E's copy of VA-VAE, with the latent statistics in its config. That it gives the same
# latents is unconfirmed. Training from a cache with --normalise-latents measures the statistics, as LightningDiT does.
extends: paper.yaml
model: SiT-XL/1
attention: softmax
model_options: {norm: rms, mlp: swiglu, rope: true, learn_sigma: false}
vae: REPA-E/vavae-hf
global_batch_size: 1024
max_steps: 80000
lr: 2e-4
betas: [0.9, 0.95]
time_sampling: logit-normal
cosine_weight: 1
