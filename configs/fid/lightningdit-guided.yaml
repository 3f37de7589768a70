# LightningDiT's guided protocol for 64 epochs. Its 800-epoch figure of 1.35 has a scale of 6.7 up to a level of 0.875.
extends: lightningdit.yaml
cfg_scale: 10
guidance_interval: [0, 0.9]
