"""Real data, a model, a loss and a metric; training; run folders. Needs the `train` extra."""
