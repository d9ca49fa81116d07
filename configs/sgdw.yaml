# SGD with momentum under Eq. 2. λ is ten times sgd.yaml's, which momentum amplifies.
optimizer:
  class_path: wdd.SGD
  init_args:
    lr: 0.1
    momentum: 0.9
    weight_decay: 5e-3
    decay: decoupled
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
