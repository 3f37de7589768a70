# SiT-L/2 with the papers' recipe.
extends: paper.yaml
model: SiT-L/2
