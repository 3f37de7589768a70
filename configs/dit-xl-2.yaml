# DiT-XL/2 with the papers' recipe.
extends: paper.yaml
model: DiT-XL/2
