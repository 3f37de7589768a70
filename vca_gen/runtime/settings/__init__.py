"""Settings: their base class, the resolver of their layers, config files, and types that many of them share."""
