# DiT-B/8 with the papers' recipe.
extends: paper.yaml
model: DiT-B/8
