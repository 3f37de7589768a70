"""From any container's paths and fields to class labels."""
