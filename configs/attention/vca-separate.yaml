# VCA with two Stage II softmaxes at 1/sqrt(d/2), as the review replies have it.
attention: vca
attention_options: {vca: {joint: false, half_scale: true}}
