"""The DiT and SiT backbone."""
