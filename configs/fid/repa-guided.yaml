# REPA's guided protocol: a scale of 1.8 at noise levels up to 0.7.
extends: repa.yaml
cfg_scale: 1.8
guidance_interval: [0, 0.7]
