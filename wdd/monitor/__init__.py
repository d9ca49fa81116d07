"""Finds and checks the weight decay of any optimizer. Needs only torch and numpy.

- `watch` and `audit` are the entry points. `wdd.callbacks` has those for Lightning and Hugging Face.
- `tracker` is the core. For each optimizer, a `follower` listens to its step `hooks`.
- `reading` says what a step's decay was. It asks wdd's optimizers; for others it steps throwaway copies
  (`wdd.optim.twin`), once in a `probe` and at every step as a `shadow`. `checks` holds that against the
  real weights.
- The meters `decay` and `norms` turn steps into tags, and `findings` says what is wrong.
"""
