"""The LightningModules and DataModules: network, batches, loss and metric."""
