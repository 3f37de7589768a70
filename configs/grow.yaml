# Fine-tunes a trained model at a larger size: --config grow --init-from RUN --image-size 512.
resize: stretch
lr_by_width: 0.1  # A rate of 8.7e-5 for XL, near the papers' 1e-4.
betas: [0.9, 0.95]
warmup_steps: 20
max_grad_norm: 1
max_steps: 20000
