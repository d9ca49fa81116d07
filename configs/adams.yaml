# AdamS (Xie et al. 2023): decay is divided by the root of the mean second moment.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 5e-4
    decay: scheduled
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
