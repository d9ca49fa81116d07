# A small GPT on Shakespeare's characters, by nanoGPT's recipe for a CPU. The run is counted in steps.
task: text
optimizer:
  class_path: wdd.Adam
  init_args:
    lr: 1e-3
    betas: [0.9, 0.99]
    weight_decay: 0.1
    decay: decoupled
schedule:
  warmup_steps: 100
  floor: 0.1
model:
  network: wdd.gpt
  network_args: {layers: 4, heads: 4, width: 128}
  decay_biases_and_norms: false
data:
  source: shakespeare
  context: 64
  batch_size: 12
trainer:
  max_steps: 2000
  val_check_interval: 500
  gradient_clip_val: 1.0
