# SGD with momentum and L2 regularisation.
optimizer:
  class_path: wdd.SGD
  init_args:
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-4
    decay: l2
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
