# DiT-S/8 with the papers' recipe.
extends: paper.yaml
model: DiT-S/8
