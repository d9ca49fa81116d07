# Three rules on digits, in a few minutes on two cores. 18 runs.
configs:
  - config: adam.yaml
    grid: {optimizer.weight_decay: [1e-4, 1e-1]}
  - adamw.yaml
  - adamw_fwd.yaml
set:
  data: {source: digits, batch_size: 128}
  trainer.max_epochs: 8
grid:
  optimizer.weight_decay: [0.1, 30]
seeds: [0, 1, 2]
