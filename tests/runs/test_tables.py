import math

import pytest

import wdd
from tests.report.synthetic import settings, write_run, write_sweep
from wdd.errors import InputError
from wdd.runs.folder import RunFolder


@pytest.fixture
def logs(tmp_path):
    write_sweep(
        tmp_path / "study",
        [(settings(seed=0), 0.25), (settings(seed=1), None), (settings(seed=2), "pending")],
        epochs=4,
    )
    write_run(tmp_path / "sgd/version_0", settings("l2", optimizer__momentum=0.9), 0.5, epochs=2)
    return tmp_path


def test_summary_has_a_row_a_run_with_flags_and_results(logs):
    summary = wdd.load_runs(str(logs)).summary.set_index("run")
    assert summary["study"].to_dict() == {
        "sgd/version_0": "",
        "study/run0000": "study",
        "study/run0001": "study",
    }
    assert summary["status"].tolist() == ["finished", "finished", "diverged"]
    assert summary["final_test_error"].tolist() == pytest.approx([0.5, 0.25, math.nan], nan_ok=True)
    assert summary.groupby("study")["final_test_metric"].mean().tolist() == [0.5, math.inf]
    assert summary["optimizer.momentum"].tolist() == pytest.approx([0.9, math.nan, math.nan], nan_ok=True)
    assert summary.loc["study/run0000", ["optimizer.betas.0", "optimizer.betas.1"]].tolist() == [0.9, 0.999]
    assert summary.groupby("optimizer.betas").size().to_dict() == {(0.9, 0.999): 3}
    assert summary["final_val_error"].dtype == float


def test_epochs_has_a_row_for_each_run_and_epoch(logs):
    epochs = wdd.load_runs(logs).epochs
    assert epochs.groupby("run")["epoch"].agg(list).tolist() == [[0, 1], [0, 1, 2, 3], [0, 1]]
    assert epochs.groupby("run")["test/error"].last()["study/run0000"] == 0.25


def test_tags_may_be_absent_empty_whole_or_infinite(tmp_path):
    rows = {
        "a": [{"epoch": 0, "step": 0, "lr": 1, "x": None}],
        "b": [{"epoch": 0, "step": 0, "lr": 0.5, "y": math.inf}, {"epoch": 1, "step": 1, "y": math.nan}],
        "c": [],
        "d": [],
    }
    for name, metrics in rows.items():
        write_run(tmp_path / name, settings(), 0.2)
        RunFolder(tmp_path / name).write_metrics(metrics)
    RunFolder(tmp_path / "d").metrics.unlink()
    epochs = wdd.load_runs(tmp_path).epochs
    assert epochs["run"].tolist() == ["a", "b", "b"]
    assert epochs[["lr", "x", "y"]].fillna(-1).to_numpy().tolist() == [
        [1, -1, -1],
        [0.5, -1, math.inf],
        [-1] * 3,
    ]
    assert epochs["x"].dtype == float


def test_planned_and_unfinished_runs_are_known(logs):
    RunFolder.create(logs / "sgd").write_config({})
    runs = wdd.load_runs(logs)
    assert runs.planned["seed_everything"].tolist() == [0, 1, 2]
    assert set(runs.planned["run"]) - set(runs.summary["run"]) == {"study/run0002"}
    assert runs.unfinished == ["sgd/version_1"]


@pytest.mark.parametrize(
    ("folder", "names", "planned"), [("study", ["run0000", "run0001"], 3), ("study/run0000", ["."], 0)]
)
def test_one_sweep_or_one_run(logs, folder, names, planned):
    runs = wdd.load_runs(logs / folder)
    assert runs.summary["run"].tolist() == runs.epochs["run"].unique().tolist() == names
    assert len(runs.planned) == planned


def test_links_are_followed_once(logs):
    (logs / "view").mkdir()
    for name, target in {"study": "study", "twin": "study", "loop": "view"}.items():
        (logs / "view" / name).symlink_to(logs / target)
    assert wdd.load_runs(logs / "view").summary["run"].tolist() == ["study/run0000", "study/run0001"]


def test_bad_input_is_named(logs):
    with pytest.raises(InputError, match="nowhere is not a folder"):
        wdd.load_runs(logs / "nowhere")
    with pytest.raises(InputError, match=r"no run under .*version_1 has ended"):
        wdd.load_runs(RunFolder.create(logs / "sgd").path)
    for damaged in ("epoch,step,lr\n0,0,fast\n", "Epoch,Step\n0,0\n"):
        (logs / "study/run0000/metrics.csv").write_text(damaged)
        with pytest.raises(InputError, match=r"run0000/metrics\.csv is damaged"):
            _ = wdd.load_runs(logs).epochs


def test_a_run_with_a_damaged_result_is_unfinished(logs):
    (logs / "study/run0000/result.json").write_text("{")
    assert wdd.load_runs(logs).unfinished == ["study/run0000"]
