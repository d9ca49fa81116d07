"""The plugin that TensorBoard finds through wdd's entry point: it reads the scalars and serves the tab."""

import math
from importlib.resources import files
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter, ScalarDatum
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response

from wdd.dashboard.charts import Run

_MOST_POINTS = 100_000  # TensorBoard itself keeps 1,000 of a tag, unless it is given --samples_per_plugin


class DashboardPlugin(TBPlugin):
    plugin_name = "wdd"

    def __init__(self, context: TBContext) -> None:
        self._provider = context.data_provider

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(
            es_module_path="/tab.js", tab_name="Weight decay", disable_reload=True, remove_dom=True
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        return {"/tab.js": Request.application(_script), "/charts": Request.application(self._charts)}

    def is_active(self) -> bool:
        return bool(self._runs(RequestContext(), ""))

    def _runs(self, context: RequestContext, experiment: str) -> list[Run]:
        listing = self._provider.list_scalars(context, experiment_id=experiment, plugin_name="scalars")
        runs = [
            Run(
                name,
                list(tags),
                last_step=max(series.max_step for series in tags.values()),
                last_written=max(series.max_wall_time for series in tags.values()),
            )
            for name, tags in listing.items()
        ]
        return [run for run in runs if run.is_monitored]

    def _charts(self, request: Request) -> Response:
        # Every TensorBoard in this environment imports the plugin, and most never need matplotlib.
        try:
            from wdd.dashboard.page import page_of
        except ModuleNotFoundError as error:  # wdd was installed with --no-deps, for its monitors alone
            return Respond(request, f"This tab needs {error.name}: install it with pip.", "text/plain")

        context, experiment = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)

        def read(run: str, tag: str) -> tuple[tuple[int, ...], tuple[float, ...]]:
            points = self._provider.read_scalars(
                context,
                experiment_id=experiment,
                plugin_name="scalars",
                downsample=_MOST_POINTS,
                run_tag_filter=RunTagFilter([run], [tag]),
            )[run][tag]
            return _latest_attempt(points)

        words = request.args.get("words", "").split()
        runs = [run for run in self._runs(context, experiment) if all(word in run.name for word in words)]
        return Respond(request, page_of(runs, read), "text/html")


def _latest_attempt(points: list[ScalarDatum]) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """The steps and values of a tag. Where a resumed run repeats steps, the later values count."""
    kept: list[tuple[int, float]] = []
    for point in points:
        while kept and kept[-1][0] >= point.step:
            kept.pop()
        # One NaN object throughout, since no other equals it when the cache of pictures is searched.
        kept.append((point.step, math.nan if math.isnan(point.value) else point.value))
    steps, values = zip(*kept, strict=True)
    return steps, values


def _script(request: Request) -> Response:
    return Respond(request, (files("wdd.dashboard") / "tab.js").read_bytes(), "text/javascript")
