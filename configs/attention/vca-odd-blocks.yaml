# VCA in blocks 1, 3, 5 and so on, and softmax attention in the rest.
attention: vca,softmax
