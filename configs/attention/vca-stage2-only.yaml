# Contrast in Stage II only.
attention: vca
attention_options: {vca: {stages: second}}
