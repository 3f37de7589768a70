"""Image folders, the VAE, latent caches and the order in which examples are seen."""
