# Eq. 1 on 8×8 digits: the explosion in under a minute, with no download.
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.999]
    weight_decay: 1.0
    decay: fixed
data:
  source: digits
  batch_size: 128
trainer:
  max_epochs: 20
