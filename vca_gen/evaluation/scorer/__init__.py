"""The one scorer, which judges samples by a run's own pictures for training, its verdict, evaluate and compare."""
