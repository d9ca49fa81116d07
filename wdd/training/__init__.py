"""`fit` and `test`: the LightningModule, its command line, checkpoints and graph capture."""
