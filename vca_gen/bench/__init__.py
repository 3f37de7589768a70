"""Times our paths against the original recipe and diffusers, and reports the self-check."""
