# The paper's Adam: L2 regularisation joins the gradient.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 1e-4
    decay: l2
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
