# Turns a trained SiT into a flow map that draws in one or two network calls: --config one-step --init-from RUN.
objective: flow-map
objective_options: {cfg_scale: 1.5}
lr_by_width: 0.1  # A rate of 8.7e-5 for XL, near the published 1e-4.
betas: [0.9, 0.95]
warmup_steps: 100
max_grad_norm: 1
