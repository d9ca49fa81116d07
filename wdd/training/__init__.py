"""`fit` and `test`: building a run from its config, training it, resuming it and recording its result."""
