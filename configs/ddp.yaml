# An overlay: `--config adamw.yaml --config ddp.yaml` shares each batch among all GPUs, or two CPU processes.
trainer:
  strategy: ddp
  devices: auto
