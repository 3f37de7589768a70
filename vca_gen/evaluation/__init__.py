"""From weights or pictures to scores."""
