"""The monitor's core: feeds a loop's optimizer steps to the meters, and logs what they return."""

import copy
from typing import Any

from torch import nn
from torch.optim import Optimizer

from wdd.monitor import dashboard
from wdd.monitor.follower import Follower
from wdd.monitor.loop import Loop
from wdd.monitor.meter import Finding, Meter, StepRecord
from wdd.monitor.transfer import Transfers
from wdd.monitor.wrappers import require_visible_weights


class Tracker:
    """Follows `optimizers` through their step hooks until `close` is called.

    Args:
        loop: The training loop.
        optimizers: Its optimizers, without a trainer's wrappers.
        model: The model, for the names of its parameters.
        meters: What to measure. The caller saves and restores their state.
        state: What `state_dict` returned in an earlier run.
    """

    def __init__(
        self,
        loop: Loop,
        optimizers: list[Optimizer],
        model: nn.Module | None,
        meters: list[Meter],
        state: dict[str, Any] | None = None,
    ) -> None:
        for optimizer in optimizers:
            require_visible_weights(optimizer)
        self.loop, self.optimizers, self.meters = loop, optimizers, meters
        self.transfers = Transfers()
        self._has_begun = False
        state = copy.deepcopy(state) or {"optimizers": {}, "reported": []}
        self._reported: list[str] = state["reported"]
        for meter in meters:
            meter.attach(optimizers, model)
        self._followers = {
            optimizer: Follower(self, position, state["optimizers"].get(str(position), {}))
            for position, optimizer in enumerate(optimizers)
            if optimizer.param_groups  # Lightning's stand-in for no optimizer has none
        }

    def write_dashboard(self) -> None:
        if self.loop.is_main:
            dashboard.write_layout(self.loop.writers(), [meter.prefix for meter in self.meters])

    def read_gradients(self, optimizer: Optimizer) -> None:
        """Read the gradients of the optimizer's coming step now, before they are clipped."""
        if follower := self._followers.get(optimizer):
            follower.read_gradients()

    def expect_step(self, optimizer: Optimizer) -> None:
        """Announce a step whose gradients are ready. If a float16 scaler then skips it, no hook is called."""
        if follower := self._followers.get(optimizer):
            follower.expect_step()

    def finish_steps(self, clipping: float | None = 1.0) -> None:
        """Send the batch's steps to the meters. One that was expected and not taken counts as skipped.

        Args:
            clipping: The factor by which the gradients had been clipped when they were read, if known.
        """
        for follower in self._followers.values():
            follower.finish(clipping, skipped_too=True)

    def flush(self) -> None:
        """Bring the meters up to date, which waits for the device if a measurement is on its way."""
        self.transfers.wait()

    def state_dict(self) -> dict[str, Any]:
        """The state, without that of the meters, as plain data that JSON can hold."""
        self.flush()
        optimizers = {str(each.position): each.state_dict() for each in self._followers.values()}
        return copy.deepcopy({"optimizers": optimizers, "reported": self._reported})

    def end(self) -> None:
        """Report what only a whole run shows."""
        self.flush()
        if steps := [each.pace.step for each in self._followers.values() if each.pace.step is not None]:
            for meter in self.meters:
                meter.end()
            self._report_meters(max(steps))

    def close(self) -> None:
        self.flush()
        for follower in self._followers.values():
            follower.hooks.remove()
        for meter in self.meters:
            meter.attach([], None)

    def begin(self, is_late: bool) -> None:
        """Called before each optimizer's first step."""
        if not self._has_begun:
            self._has_begun = True
            for meter in self.meters:
                meter.begin(is_late)

    def receive(self, record: StepRecord, findings: list[Finding]) -> None:
        """Hand a finished step to the meters, and log their values if it is a logged step."""
        for finding in findings:
            self._report(finding, self.meters[0].prefix, record.step)
        tags: dict[str, float] = {}
        for meter in self.meters:
            if values := meter.receive(record):
                tags |= meter.publish(values)
        self._report_meters(record.step)
        if tags and record.due and self.loop.is_main:
            self.loop.log(tags, self.loop.first_step + record.step)

    def _report_meters(self, step: int) -> None:
        for meter in self.meters:
            while meter.findings:
                self._report(meter.findings.pop(0), meter.prefix, step)

    def _report(self, finding: Finding, prefix: str, step: int) -> None:
        """Print a finding and keep it in TensorBoard, once for each kind."""
        kind, message = finding
        if kind in self._reported:
            return
        self._reported.append(kind)
        if self.loop.is_main:
            step += self.loop.first_step
            print(f"wdd, step {step}: {message}")
            dashboard.write_text(self.loop.writers(), f"{prefix}findings/{kind}", message, step)
