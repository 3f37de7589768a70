# DiT's protocol for its headline figure: guidance 1.5 on three channels, and the ft-ema decoder.
extends: dit.yaml
cfg_scale: 1.5
vae: ema
