"""What a model may be conditioned on besides the class: the interface and registry of conditions."""
