# Contrast tokens by max pooling.
attention: vca
attention_options: {vca: {generator: max}}
