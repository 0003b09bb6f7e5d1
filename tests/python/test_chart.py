"""bench/chart.py, on made-up results."""

import json
import sys
from xml.etree import ElementTree

import chart
import pytest

FIGURES = {"card": "NVIDIA H100 80GB HBM3", "error": 0.001, "peer_error": 0.001}


def drawn(folder, monkeypatch, **changes):
    (folder / "results.json").write_text(json.dumps({"resnet50:1": FIGURES | {"microseconds": 391 / 4} | changes}))
    lines = [FIGURES, {"microseconds": 200}, {"compiled_graph": 120}, {"eager_graph": 100}]
    (folder / "stock.jsonl").write_text("\n".join(json.dumps({"case": "<a & b>", **line}) for line in lines))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", "chart.py results.json stock.jsonl --output chart.svg".split())
    chart.main()
    return ElementTree.parse(folder / "chart.svg")


def test_a_gain_and_a_loss_point_apart_on_one_scale(tmp_path, monkeypatch):
    svg = drawn(tmp_path, monkeypatch)
    gain, loss = ({name: float(bar.get(name)) for name in ("x", "width")} for bar in svg.findall("{*}rect"))
    assert (loss["x"] + loss["width"], 2 * loss["width"]) == pytest.approx((gain["x"], gain["width"]), abs=0.2)
    assert {"<a & b>", "4.00×", "0.50×", "200 / 100"} <= {text.text for text in svg.findall("{*}text")}


@pytest.mark.parametrize("changes", [{"error": 0.01}, {"card": "another"}])
def test_a_wrong_result_or_a_peer_from_another_card_is_not_drawn(tmp_path, monkeypatch, changes, capsys):
    with pytest.raises(SystemExit):
        drawn(tmp_path, monkeypatch, **changes)
    assert "resnet50:1" in capsys.readouterr().err
