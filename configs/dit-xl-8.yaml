# DiT-XL/8 with the papers' recipe.
extends: paper.yaml
model: DiT-XL/8
