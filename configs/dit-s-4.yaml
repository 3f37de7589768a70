# DiT-S/4 with the papers' recipe.
extends: paper.yaml
model: DiT-S/4
