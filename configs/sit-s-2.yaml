# SiT-S/2 with the papers' recipe.
extends: paper.yaml
model: SiT-S/2
