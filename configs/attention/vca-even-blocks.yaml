# VCA in blocks 2, 4, 6 and so on, and softmax attention in the rest.
attention: softmax,vca
