"""The optional parts of the loss, and the rules for which of them go together."""
