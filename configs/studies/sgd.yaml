# The paper's Figure 1b: Eq. 2 against Eq. 1 under SGD without momentum. It gives no grid, so this one is ours. 50 runs.
configs: [sgdw.yaml, sgd_fwd.yaml]
set:
  optimizer.momentum: 0
grid:
  optimizer.weight_decay: {from: 1e-5, to: 1e-1, points: 5}
seeds: [0, 1, 2, 3, 4]
