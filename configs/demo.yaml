# The demo's run, for 8 x 8 digits on a CPU.
extends: auto.yaml
vae: none
max_steps: 1000
