# SiT-XL/2 with the papers' recipe.
extends: paper.yaml
model: SiT-XL/2
