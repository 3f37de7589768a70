# DiT-L/4 with the papers' recipe.
extends: paper.yaml
model: DiT-L/4
