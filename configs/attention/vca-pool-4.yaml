# VCA with 4 x 4 contrast tokens.
attention: vca
attention_options: {vca: {pool: [4, 4]}}
