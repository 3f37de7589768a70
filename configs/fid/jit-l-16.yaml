# JiT-L/16's protocol: 50 steps, with guidance from t = 0.1.
extends: jit-b-16.yaml
cfg_scale: 2.4
