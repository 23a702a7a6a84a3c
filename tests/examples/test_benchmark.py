"""The benchmark's sweep, scale selection and statistics."""

import dataclasses
import itertools
import os

import numpy as np
import pytest


def test_a_sweep_records_a_run_and_does_not_repeat_it(import_example, tmp_path, monkeypatch):
    sweep, path = import_example("sweep"), tmp_path / "results.jsonl"
    task = dataclasses.replace(sweep.ALL_TASKS["cart-pole"], frames=6144)
    monkeypatch.setitem(sweep.ALL_TASKS, "cart-pole", task)
    monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    sweep.execute_run(("cart-pole", "none", None, 1), path, "commit", 0)
    (record,) = import_example("records").read_records(path).values()
    assert record.key == ("cart-pole", "none", None, 1) and 0.01 < record.score < 0.2
    args = sweep.Args(tasks=("cart-pole",), methods=("none",), results=path)
    assert sweep.list_missing_runs(args) == [("cart-pole", "none", None, 2)]
    with pytest.raises(LookupError, match="--stage tune"):
        sweep.list_missing_runs(dataclasses.replace(args, stage="report", methods=("etd",)))
    with pytest.raises(LookupError, match="not among"):
        sweep.list_missing_runs(dataclasses.replace(args, stage="report", seeds=(1,)))


def test_the_score_is_the_normalised_area_under_the_curve(import_example):
    records = import_example("records")
    rows = [{"frames": 0}, {"frames": 100_000, "task_return": -100}]
    curve = records.compute_curve("car", rows)
    assert records.Record("car", "ec", None, 1, "", 0, None, curve).score == pytest.approx(0.5)


def test_the_report_selects_scales_on_tuning_seeds_only(import_example, tmp_path):
    suite, records, report = (import_example(name) for name in ("suite", "records", "report"))
    results, seeds = {}, (*suite.TUNING_SEEDS, *suite.REPORT_SEEDS)
    for (name, task), method, seed in itertools.product(suite.TASKS.items(), ("ec", "etd"), seeds):
        for alpha in suite.METHODS[method].scales:
            tuning_score = 0.9 if alpha == (0.1 if name == "car" else 0.003) else 0.1
            report_score = {None: 0.5, 0.003: 0.25}.get(alpha, 1)
            score = tuning_score if seed in suite.TUNING_SEEDS else report_score
            curve = [float(np.interp(score, (0, 1), task.bounds))] * records.CURVE_LENGTH
            record = records.Record(name, method, alpha, seed, "", 0, task.frames, curve)
            results[record.key] = record
    variants = report.collect_results(results)
    methods = {variant.label: runs for variant, runs in variants.items()}
    assert list(methods) == ["ec", "etd, alpha=0.003", "etd, tuned per task"]
    assert methods["etd, tuned per task"]["car"][0].alpha == 0.1
    table = report.format_table(methods)
    assert "| car | 0.50 (8/8, 100k) | 0.25 (8/8, 100k) | 1.00 (8/8, 100k) |" in table
    assert "| cart-pole | 0.50 (8/8, 60k) | 0.25 (8/8, 60k) | 0.25 (8/8, 60k) |" in table
    rows = report.format_summary(variants).splitlines()[3:]
    assert [row.split(" | ")[3] for row in rows] == ["1.00 [1.00, 1.00]", "0.92 [0.92, 0.92]"]
    reversed_row = report.format_summary(variants, "etd").splitlines()[2]
    assert reversed_row.split(" | ")[3] == "0.08 [0.08, 0.08]"
    assert report.select_best_scales(variants)["etd"] is methods["etd, tuned per task"]
    del results["car", "etd", 0.1, 1]
    assert [x.label for x in report.collect_results(results)] == ["ec", "etd, tuned per task"]
    report.draw_curves(methods, tmp_path / "benchmark.png")
    assert (tmp_path / "benchmark.png").stat().st_size > 10_000


def test_the_frame_ratio_counts_an_unsolved_run_as_its_budget(import_example):
    records, report = import_example("records"), import_example("report")

    def create_results(**solved_at):
        curve = [0] * records.CURVE_LENGTH
        return {
            t: [records.Record(t, "", None, 0, "", 0, x, curve)] * 2 for t, x in solved_at.items()
        }

    default = create_results(car=25_000, point=50_000, cheetah=1)
    peer = create_results(car=None, point=50_000, cheetah=1000)
    summary = report.format_summary({report.Variant("ec"): default, report.Variant("none"): peer})
    assert summary.endswith("| 0.50 [0.50, 0.50] |") and "| none | 3 |  |" in summary


def test_a_paper_task_uses_the_scale_of_its_tuning_task(import_example, tmp_path):
    suite, records, sweep = (import_example(name) for name in ("suite", "records", "sweep"))
    path = tmp_path / "results.jsonl"

    def store_run(key, cells):
        curve = [0] * (records.CURVE_LENGTH - 1) + [cells]
        records.append_record(path, records.Record(*key, "", 0, None, curve))

    args = sweep.Args(tasks=("maze-fire",), methods=("oracle",), results=path)
    for key in sweep.list_missing_runs(args):
        assert key[0] == "maze"
        store_run(key, 50 if key[2] == 0.1 else 10)
    args = dataclasses.replace(args, stage="report", seeds=suite.PAPER_SEEDS)
    for key in sweep.list_missing_runs(args):
        assert not import_example("claims").collect_rows(records.read_records(path))
        assert key[:3] == ("maze-fire", "oracle", 0.1)
        store_run(key, key[3] - 200)
    (row,) = import_example("claims").collect_rows(records.read_records(path))
    assert row[:2] == ["maze-fire", "oracle"] and row[2].startswith("3.00 [")
    assert row[3] == "1.0, 2.0, 3.0, 4.0, 5.0"


def test_the_stored_results_belong_to_the_suite(import_example):
    suite, records = import_example("suite"), import_example("records")
    stored = records.read_records(records.RESULTS_PATH)
    assert stored
    for task, method, alpha, seed in stored:
        assert task in suite.ALL_TASKS and alpha in suite.METHODS[method].scales
        assert seed in (*suite.TUNING_SEEDS, *suite.REPORT_SEEDS)
