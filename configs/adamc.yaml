# AdamC (Defazio 2025): decay follows the square of the schedule.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 1e-2
    decay: corrected
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 100
