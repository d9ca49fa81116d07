# The CIFAR-10 recipe of Xie et al. (2023), who report 4.91% (AdamS), 5.01% (SGD), 5.08% (AdamW) and 6.53% (Adam). 12 runs.
configs:
  - adams.yaml
  - sgd.yaml
  - config: adamw.yaml
    set: {optimizer.weight_decay: 0.5}
  - config: adam.yaml
    set: {optimizer.weight_decay: 5e-4}
set:
  model.network_args.stem: cifar
  data: {batch_size: 128, crop_padding: 4, flip: true}
  schedule: {shape: step, drop_epochs: 80, drop_factor: 0.1}
  trainer.max_epochs: 200
seeds: [0, 1, 2]
