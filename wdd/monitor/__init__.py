"""Finds and checks the weight decay of any optimizer. Needs only torch and numpy.

- `watch` and `audit` are the entry points. `wdd.callbacks` has those for Lightning and Hugging Face.
- `tracker` is the core. For each optimizer, it has a `follower`, which the step `hooks` call.
- `reading` says what a step's decay was. wdd's optimizers report it. Any other is measured on twins, which
  are throwaway copies of it around a small weight (`wdd.optim.twin`). The `probe` steps twins to find a rule,
  a `shadow` is a twin that steps along with the run, and `checks` compares the result with the real weights.
- The meters `decay` and `norms` turn steps into tags, and `findings` says what is wrong.

θ is the weights, λ is `weight_decay`, d is the share of each weight that a step removes, and Λ is d/lr.
"""
