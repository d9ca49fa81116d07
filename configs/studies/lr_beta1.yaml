# §4.3 of the paper: learning rate against β₁, from 2^-2 to 2^-0.1. 660 runs.
# Its authors left λ at torch's defaults: 0 for Adam, and 0.01 for AdamW.
configs:
  - config: adam.yaml
    set: {optimizer.weight_decay: 0}
  - adamw.yaml
grid:
  optimizer.lr: {from: 9.765625e-5, to: 0.1, points: 11}
  optimizer.betas.0: {from: 0.25, to: 0.933032991537, points: 6}
seeds: [0, 1, 2, 3, 4]
