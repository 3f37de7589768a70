# DiT-B/4 with the papers' recipe.
extends: paper.yaml
model: DiT-B/4
