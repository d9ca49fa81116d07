# strong_decay.yaml cut down for two CPU cores: 600 steps on 3,840 CIFAR-10 images, at one learning rate.
# A full run has 16 times the steps, so each λ here is 16 times the full-length λ with the same total shrinkage:
# 0.001 (negligible), 0.1 (the paper's largest), 0.5 (Xie et al.'s) and 2.
configs:
  - config: adam.yaml
    grid: {optimizer.weight_decay: [1.6e-5, 1.6e-3, 1.6e-2, 0.16]}
  - adamw.yaml
  - adamw_fwd.yaml
set:
  data: {train_size: 3840, test_size: 5000, batch_size: 128}
  trainer: {max_epochs: 20, check_val_every_n_epoch: 4}
grid:
  optimizer.weight_decay: [0.016, 1.6, 8, 32]
seeds: [0, 1, 2]
