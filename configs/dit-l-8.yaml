# DiT-L/8 with the papers' recipe.
extends: paper.yaml
model: DiT-L/8
