import csv
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
from omegaconf import OmegaConf

from probgraph.experiments.config.arguments import Arguments, literal_override
from probgraph.experiments.tables.writing import write_csv

ROOT = Path(__file__).parents[3]
CSV = "data=csv data.path=a.csv"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("inference.drawz=5", "no key 'inference.drawz'. The nearest is 'inference.draws'"),
        ("draws=5", "no key 'draws'. The nearest is 'inference.draws'"),
        ("modle=sir", "no key 'modle'. The nearest is 'model'"),
        ("resum=run", "The nearest is 'resume'"),
        ("+inference.chain=2", "no key 'inference.chain'. The nearest is 'inference.chains'"),
        ("~inference.draws", "'inference.draws'"),
        ("model=sier", "no model 'sier'. The nearest is 's"),
        ("model=mine.py", "set model=custom model.path=mine.py"),
        ("seed", "'seed'"),
        ("seed=-1", "'seed': must be at least 0"),
        ("inference.draws=many", "'inference.draws'"),
        ("inference.draws=0", "'inference.draws': must be at least 1"),
        ("inference=nested inference.runs=0", "'inference.runs': must be at least 1"),
        ("model=stochastic_seir inference=nuts", "needs inference=particles"),
        ("task.interval=90", "'task.interval'"),
        ("task=forecast task.scenario=-1", "'task.scenario'"),
        ("task=forecast task.scenario={1979-01-01:0.5}", "not from 1978-01-22 to 1978-02-18"),
        ("task=compare model=sir", "takes task.models"),
        ("task=compare task.models=[sir,sir]", "with different names"),
        ("task=compare model.transmision=walk", "nearest is 'model.transmission'"),
        ("data=csv", "Set data.path"),
        (CSV, "Set data.kind to incidence if the counts are new cases"),
        (f"{CSV} data.kind=incidence", "'data.path'"),
        ("resume=nowhere", "nowhere is not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_key(refusal, overrides, message):
    assert message in refusal(*overrides.split())


def test_the_traceback_can_be_asked_for(command, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match=r"task\.interval"):
        command("task.interval=2")


def test_help_lists_the_choices(succeeds):
    assert "task: backtest, calibrate, compare, fit, forecast, simulate, train" in succeeds(
        "--help"
    )


@pytest.mark.quick_for("fit")
@pytest.mark.parametrize("file", sorted((ROOT / "conf" / "task").iterdir()), ids=lambda x: x.stem)
def test_each_task_has_a_script(file, succeeds, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["script", "--cfg", "job", "seed=5"])
    runpy.run_path(ROOT / "scripts" / f"{file.stem}.py", run_name="__main__")
    assert capsys.readouterr().out == succeeds(f"task={file.stem}", "seed=5", "--cfg", "job")


@pytest.mark.parametrize("text", ["Gamma(2, 1)", "Fälle (neu).csv", ",", "it's", "~/a=b.csv"])
def test_a_value_needs_no_quotes_for_hydra(text):
    assert Arguments.parse([f"a.b={text}"]).settings() == {"a.b": text}


def test_a_sweep_over_priors_is_split_between_them():
    found = Arguments.parse(["-m", "r0=Gamma(2, 1),Gamma(log(6),2)", "seed=range(3)"])
    assert found.words == ['r0="Gamma(2, 1)","Gamma(log(6),2)"', "seed=range(3)", "-m"]


@pytest.mark.parametrize("text", ["${HOME}", "a\\${b}", 'say "x"', "C:\\runs\\"])
def test_a_setting_reaches_the_config_unchanged(text):
    assert OmegaConf.create(Arguments([literal_override("key", text)], []).settings()).key == text


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " \t=1", "a;=1", "a\r=1", "\uff1d1", "-2.5", "a-b"]
    table = pd.DataFrame({"=head": texts, "number": -1.5}, pd.Index(texts, name="@index"))
    write_csv(table, tmp_path / "a.csv")
    with open(tmp_path / "a.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'@index", "'=head", "number"]
    safe = ["'=1+1", "'+A1", "'-A1", "'@SUM(A1)", "' \t'=1", "a;'=1", "a\n'=1", "'\uff1d1"]
    assert rows == [[text, text, "-1.5"] for text in [*safe, "-2.5", "a-b"]]
