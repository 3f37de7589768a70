# SiT's ODE protocol: 125 Heun steps, which are 250 network calls.
extends: sit-sde.yaml
sampler: heun
num_sampling_steps: 125
