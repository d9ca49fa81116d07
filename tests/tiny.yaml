# An overlay on demo.yaml. 150 images in batches of 32 make five steps an epoch, the last one short.
optimizer: {lr: 1e-2}
model: {network: tests.networks.tiny}
data: {train_size: 150, test_size: 101, batch_size: 32}
trainer: {max_epochs: 3, accelerator: cpu}
