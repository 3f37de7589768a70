"""Autoencoders, which turn pixels into the latents that a model sees, and back."""
