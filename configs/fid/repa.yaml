# REPA's unguided protocol: 250 SDE steps. Its diffusion of 2(1 - t) is the one that SiT calls sigma.
extends: sit-sde.yaml
cfg_channels: all
