"""The benchmark's files, its progress bar, and the README's chart."""

import csv
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.benchmark import SMALL

from tilewise.bench.results import Results, Row
from tilewise.bench.suites import SUITES

pytest.importorskip("matplotlib")

from tilewise.bench.chart import chart

headline = SimpleNamespace(**runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts" / "draw_headline.py")))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def results_of(suite, cases, **milliseconds):
    """Each provider has one time for each case, in both passes."""
    rows = [
        Row(case, mode, provider, {"ms": ms})
        for mode in ("fwd", "bwd")
        for provider, times in milliseconds.items()
        for case, ms in zip(cases, times, strict=True)
    ]
    return Results(suite, "a summary", {"gpu": "Some GPU", "cpu": "Some CPU"}, {"PyTorch": "2.0"}, rows)


def test_the_files_hold_the_rows_and_the_machine(bench, tmp_path):
    _, rows = bench(f"{SMALL} --mode fwd --only tilewise cudnn sdpa --output {tmp_path}/new")
    assert names_in(tmp_path / "new") == ["custom.csv", "custom.json", "custom.png"]
    results = Results.load(tmp_path / "new/custom.json")
    assert (results.rows, results.versions["PyTorch"]) == (rows, torch.__version__)
    ours, skipped, _ = csv.DictReader((tmp_path / "new/custom.csv").read_text().splitlines())
    assert {key: float(ours[key]) for key in rows[0].figures} == rows[0].figures
    assert (skipped["seq_len"], skipped["ms"], skipped["note"]) == ("200", "", "it needs a GPU")
    assert ours["hardware"] == results.machine["cpu"] and torch.__version__ in ours["versions"]


def test_passes_and_decoding_get_a_file_each(bench, tmp_path):
    _, rows = bench(f"{SMALL} --mode decode bwd --only tilewise --output {tmp_path} --formats json")
    assert [(row.mode, row.case.queries) for row in rows] == [("bwd", 200), ("decode", 1)]
    assert names_in(tmp_path) == ["custom.json", "custom_decode.json"]


def test_it_needs_neither_matplotlib_nor_rich(bench, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "rich", None)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert bench(f"{SMALL} --mode fwd --output {tmp_path}")[0] == 0
    assert names_in(tmp_path) == ["custom.csv", "custom.json"]
    assert "need matplotlib" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar_and_whole_lines(bench, monkeypatch, capsys):
    for name, value in {"TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    bench(f"{SMALL} --mode fwd --mask full causal")
    output = capsys.readouterr().out
    assert " 50%" in output
    assert sum("sdpa" in line and line.endswith("1.000x") for line in output.splitlines()) == 2


def test_a_folder_that_cannot_be_made_is_named_before_the_run(bench, tmp_path, capsys):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        bench(f"{SMALL} --output {tmp_path}/file")
    assert f"{tmp_path}/file" in capsys.readouterr().err


def test_a_chart_has_a_bar_for_each_figure_and_names_the_machine():
    figure = chart(results_of("masks", SUITES["masks"].cases[:2], tilewise=[1, 2], flex=[3, 4]), "ms")
    assert [[bar.get_width() for bar in panel.patches] for panel in figure.axes] == [[1, 2, 3, 4]] * 2
    assert figure.get_supxlabel() == "Some GPU; Some CPU\nPyTorch 2.0"


def test_the_headline_shows_losses_to_the_fastest_peer(tmp_path, capsys):
    results = results_of("dense", SUITES["dense"].cases[:2], tilewise=[4, 4], cudnn=[1, 16], fa3=[2, 4])
    [line] = headline.lines_of(results)
    assert (line.peers, line.speedups["backward"]) == (["cuDNN", "FlashAttention-3"], [0.25, 1])
    [panel] = headline.chart([line]).axes
    assert panel.get_title("left") == "Some GPU"
    assert [bar.get_x() + bar.get_width() for bar in panel.patches] == pytest.approx([0.5, 0.5])

    results.save(tmp_path / "dense.json")
    headline.main([f"{tmp_path}/dense.json", "--output", f"{tmp_path}/chart.png"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "0.500x, from 0.250 to 1.000 in 2 cases" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "message"), [("failed", "would hide"), ("ok", "has no case"), (None, "no results")])
def test_the_headline_refuses_what_it_cannot_show(status, message, tmp_path, capsys):
    results, path = results_of("dense", SUITES["dense"].cases[:1], tilewise=[1]), tmp_path / "dense.json"
    replace(results, rows=[replace(row, status=status) for row in results.rows]).save(path)
    if status is None:
        path.write_text("[]")
    with pytest.raises(SystemExit, match="2"):
        headline.main([str(path), "--output", f"{tmp_path}/chart.png"])
    assert message in capsys.readouterr().err
