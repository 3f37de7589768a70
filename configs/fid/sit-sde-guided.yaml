# SiT's guided SDE protocol.
extends: sit-sde.yaml
cfg_scale: 1.5
