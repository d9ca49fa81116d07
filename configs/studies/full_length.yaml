# Does fixed decay (Eq. 1) do worse than AdamW's (Eq. 2) once decay is strong enough to matter? 6 runs.
# Each is the paper's whole recipe, with the weight_decay that Xie et al. use on CIFAR-10.
configs: [adamw.yaml, adamw_fwd.yaml]
set:
  optimizer.weight_decay: 0.5
seeds: [0, 1, 2]
