# The negative stream has no embedding.
attention: vca
attention_options: {vca: {negative: pool}}
