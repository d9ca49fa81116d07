"""Running a module's step as CUDA graphs, so that the host launches one graph for hundreds of kernels.

It needs three things of a LightningModule: `network`, `step` and `passes` (see `wdd.tasks.passes`).

| File | Job |
|---|---|
| execution.py | The callback that chooses how a run's steps are executed |
| passes.py | Replaying a graph for each shape of batch, and going on eagerly if there can be none |
| recording.py | Capturing one graph, and checking it against the eager step |
| gradients.py | The fixed memory that graphs write gradients to, and its sum over ranks |
| network_state.py | What a graph assumes of a network, and noticing when that changes |
| safety.py | Which networks may be captured |
"""

from wdd.training.capture.execution import Execution

__all__ = ["Execution"]
