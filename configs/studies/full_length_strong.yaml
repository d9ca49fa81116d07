# full_length.yaml with four times the decay, on one seed. 2 runs.
configs: [adamw.yaml, adamw_fwd.yaml]
set:
  optimizer.weight_decay: 2
seeds: [0]
