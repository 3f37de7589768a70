# SiT-S/4 with the papers' recipe.
extends: paper.yaml
model: SiT-S/4
