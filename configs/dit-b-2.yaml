# DiT-B/2 with the papers' recipe.
extends: paper.yaml
model: DiT-B/2
