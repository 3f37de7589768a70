# SiT-S/8 with the papers' recipe.
extends: paper.yaml
model: SiT-S/8
