# VCA with 16 x 16 contrast tokens.
attention: vca
attention_options: {vca: {pool: [16, 16]}}
