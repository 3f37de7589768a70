# SiT-B/4 with the papers' recipe.
extends: paper.yaml
model: SiT-B/4
