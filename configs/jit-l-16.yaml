# JiT-L/16 in pixels at 256 px, as published. Score it with fid/jit-l-16.
# Published, and unconfirmed at the source: 459 M parameters, and a guided FID-50K of 2.36.
# Ours differs: it keeps one EMA, where JiT takes the best of 0.9996, 0.9998 and 0.9999.
extends: jit-b-16.yaml
model: SiT-L/16
