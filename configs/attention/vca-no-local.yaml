# VCA without the depthwise term, as the paper's text has it.
attention: vca
attention_options: {vca: {local: false}}
