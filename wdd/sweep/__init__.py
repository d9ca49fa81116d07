"""Studies: planning a grid of ordinary `fit` runs, and working through it here or on Slurm."""
