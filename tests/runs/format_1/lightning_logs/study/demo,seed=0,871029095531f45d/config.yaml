# A wdd run. `wdd fit --config` with this file repeats it in a new folder.
seed_everything: 0
name: demo
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 1.0
    decay: fixed
    amsgrad: false
schedule:
  shape: cosine
  interval: epoch
  warmup_epochs: 0.0
  floor: 0.0
  restart_epochs: null
  restart_growth: 1.0
  drop_epochs: null
  drop_factor: 0.1
model:
  network: tests.networks.tiny
  network_args: {}
  decay_biases_and_norms: true
  compile: false
  cuda_graph: false
data:
  source: digits
  batch_size: 32
  train_size: 150
  test_size: 101
  val_size: 0
  crop_padding: 0
  flip: false
  image_size: null
  cache_dir: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
checkpoint_seconds: null
