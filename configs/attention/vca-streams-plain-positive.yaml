# The positive stream has no embedding.
attention: vca
attention_options: {vca: {positive: pool}}
