# Three decay rules on a small GPT that overfits: it reads 20,000 characters of Shakespeare about 77 times. 54 runs.
# The learning rate falls to 0, as in the paper, and not to gpt.yaml's tenth of the peak.
configs:
  - {config: gpt.yaml, name: decoupled}
  - {config: gpt.yaml, name: fixed, set: {optimizer.decay: fixed}}
  - {config: gpt.yaml, name: corrected, set: {optimizer.decay: corrected}}
set:
  data.train_size: 20000
  schedule.floor: 0
grid:
  optimizer.weight_decay: [0.1, 0.5, 1, 2, 4, 8]
seeds: [0, 1, 2]
