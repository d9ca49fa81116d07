# §4.2 of the paper: learning rate against λ, each halved ten times. 1,210 runs.
configs: [adam.yaml, adamw.yaml]
grid:
  optimizer.lr: {from: 9.765625e-5, to: 0.1, points: 11}
  optimizer.weight_decay: {from: 9.765625e-7, to: 1e-3, points: 11}
seeds: [0, 1, 2, 3, 4]
