"""Images in any container, their labels and further inputs, and latent caches."""
