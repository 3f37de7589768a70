# JiT-H/16 in pixels at 256 px, as published. Score it with fid/jit-h-16.
# Published, and unconfirmed at the source: 953 M parameters, and a guided FID-50K of 1.86.
# Ours differs: it keeps one EMA, where JiT takes the best of 0.9996, 0.9998 and 0.9999.
extends: jit-b-16.yaml
model: SiT-H/16
model_options: {bottleneck: 256, dropout: 0.2}
