# §4.1 of the paper: L2, Eq. 2 and Eq. 1 at six strengths. 90 runs.
configs: [adam.yaml, adamw.yaml, adamw_fwd.yaml]
grid:
  optimizer.weight_decay: [1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6]
seeds: [0, 1, 2, 3, 4]
