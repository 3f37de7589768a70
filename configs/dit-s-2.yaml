# DiT-S/2 with the papers' recipe.
extends: paper.yaml
model: DiT-S/2
