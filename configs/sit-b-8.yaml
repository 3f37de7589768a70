# SiT-B/8 with the papers' recipe.
extends: paper.yaml
model: SiT-B/8
