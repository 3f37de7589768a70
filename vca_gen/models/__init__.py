"""The transformer that DiT and SiT share, the interface of other backbones, and the autoencoders."""
