# 512 px, laid over a model's config or over grow. An /2 model then has 1,024 tokens. The memory settings are untuned.
image_size: 512
micro_batch_size: 32
