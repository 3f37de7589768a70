# Contrast in Stage I only.
attention: vca
attention_options: {vca: {stages: first}}
