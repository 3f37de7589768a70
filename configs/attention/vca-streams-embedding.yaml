# Both streams are embeddings alone.
attention: vca
attention_options: {vca: {positive: embedding, negative: embedding}}
