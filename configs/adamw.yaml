# The paper's AdamW, Eq. 2: decay follows the learning rate.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 1e-2
    decay: decoupled
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
