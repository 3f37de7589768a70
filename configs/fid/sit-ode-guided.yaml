# SiT's guided ODE protocol.
extends: sit-ode.yaml
cfg_scale: 1.5
