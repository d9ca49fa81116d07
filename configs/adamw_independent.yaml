# Loshchilov and Hutter's AdamW: decay follows the schedule, but not the peak learning rate.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 1e-5
    decay: independent
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
