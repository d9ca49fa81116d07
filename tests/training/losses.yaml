# Losses by epoch from release 0.1.0, with these flags on top of demo.yaml and tests/tiny.yaml.
fixed:
  flags: ''
  identity: 871029095531f45d
  train/loss: [1.8639318, 0.76336032, 0.48447812]
  test/loss: [1.3366993, 0.86055823, 0.75930022]
augmented:
  flags: --data.crop_padding 1 --data.flip true --data.val_size 40 --optimizer.decay decoupled --seed_everything 3
  identity: f601aeb00b5291e9
  train/loss: [2.3640765, 2.1024601, 2.0421736]
  test/loss: [1.9894674, 1.7702068, 1.6961605]
sgd:
  flags: --optimizer wdd.SGD --optimizer.lr 0.1 --optimizer.momentum 0.9 --optimizer.weight_decay 0.01 --schedule.interval step --schedule.warmup_epochs 0.5 --model.decay_biases_and_norms false
  identity: 57689a5450ccd7a2
  train/loss: [1.9911233, 0.47817714, 0.22781313]
  test/loss: [0.99599704, 0.44834101, 0.40270566]
torch:
  flags: --optimizer torch.optim.AdamW --optimizer.lr 0.01 --trainer.gradient_clip_val 0.5 --trainer.max_steps 13
  identity: d4bb1500ed74645c
  train/loss: [1.8572715, 0.72725235, 0.42823739]
  test/loss: [1.271898, 0.75356864, 0.68614595]
scheduled:
  flags: --optimizer.decay scheduled --optimizer.weight_decay 0.001 --data.train_size 128 --trainer.accumulate_grad_batches 2
  identity: 4638ed061238577f
  train/loss: [2.3001187, 1.3774632, 0.98755173]
  test/loss: [1.7931651, 1.3915492, 1.2373327]
resnet:
  flags: --model.network wdd.resnet18 --optimizer.lr 0.0001 --data.train_size 64 --data.test_size 20 --trainer.max_epochs 2 --trainer.precision 64
  identity: eaff8163e7c25a21
  train/loss: [2.5193638, 1.9311991]
  test/loss: [2.3014641, 2.3070929]
