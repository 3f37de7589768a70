# SiT's SDE protocol, which its quoted figures use. The decoder is its script's default.
extends: dit.yaml
sampler: sde
diffusion_form: sigma
last_step: mean
last_step_size: 0.04
vae: ema
