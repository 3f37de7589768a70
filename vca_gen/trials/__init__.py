"""The self-check's trials. They run in a process of their own, which may crash or hang without harm."""
