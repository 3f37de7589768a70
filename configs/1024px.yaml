# 1,024 px, laid over a model's config or over grow. An /2 model then has 4,096 tokens. The memory settings are untuned.
image_size: 1024
micro_batch_size: 8
activation_checkpointing: true
