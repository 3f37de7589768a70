# DiT-XL/4 with the papers' recipe.
extends: paper.yaml
model: DiT-XL/4
