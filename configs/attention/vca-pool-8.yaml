# VCA with 8 x 8 contrast tokens.
attention: vca
attention_options: {vca: {pool: [8, 8]}}
