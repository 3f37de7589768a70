# SiT-B/2 with the papers' recipe.
extends: paper.yaml
model: SiT-B/2
