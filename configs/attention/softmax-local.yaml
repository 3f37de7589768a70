# Softmax attention with VCA's depthwise term: the control.
attention: softmax
attention_options: {softmax: {local: true}}
