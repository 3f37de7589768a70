# DiT-L/2 with the papers' recipe.
extends: paper.yaml
model: DiT-L/2
