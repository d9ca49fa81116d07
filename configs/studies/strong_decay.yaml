# The experiment that the paper lacks: each rule from harmless to too strong. 540 runs.
# At lr 1e-3, AdamW's decay alone keeps 95% of the weights' size at the low end of its range, and e^-500 at the high end.
configs:
  - config: adam.yaml
    grid: {optimizer.weight_decay: {from: 1e-5, to: 1e-1, points: 9}}
  - config: adamw.yaml
    grid: {optimizer.weight_decay: {from: 1e-2, to: 100, points: 9}}
  - config: adamw_fwd.yaml
    grid: {optimizer.weight_decay: {from: 1e-2, to: 100, points: 9}}
  - config: adamw_independent.yaml
    grid: {optimizer.weight_decay: {from: 1e-5, to: 1e-1, points: 9}}
grid:
  optimizer.lr: {from: 5e-4, to: 8e-3, points: 5}
seeds: [0, 1, 2]
