# Differential attention in both stages, with no embeddings.
attention: vca
attention_options: {vca: {differential: true}}
