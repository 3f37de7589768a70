"""Latent caches: ours, which vca-gen encode writes, and other tools'."""
