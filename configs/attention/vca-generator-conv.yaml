# Contrast tokens by a strided convolution.
attention: vca
attention_options: {vca: {generator: conv}}
