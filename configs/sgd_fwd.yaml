# SGD with momentum under Eq. 1.
optimizer:
  class_path: wdd.SGD
  init_args:
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-3
    decay: fixed
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
