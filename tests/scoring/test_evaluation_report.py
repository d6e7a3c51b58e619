import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from PIL import ExifTags, Image

from yomind.evaluation.comparison import Comparison
from yomind.evaluation.report import GalleryItem, write_report
from yomind.evaluation.summary import format_summary

MARKUP = '<script>document.title = "changed"</script>"></style>&amp;'


def build_metrics(name):
    references = {"x": ["a dog runs"], "y": ["one cat sits"]}
    captions = {"model": ["a dog runs", "one cat", "a dog", ""], "shuffled": [""] * 4, name: ["a"] * 4}
    comparison = Comparison(["s1", "s1", name, name], list("xyxy"), captions, references, ["fast"], resamples=100)
    comparison.add_metric("clip_score", dict.fromkeys(captions, [70.0, 72.0, 74.0, 77.2]))
    condition = comparison.summary(["a dog"]) | {
        "by_distance": comparison.by_bin([1, 2, 3, 4], bins=2),
        "by_confidence": comparison.by_bin([0, 0, 0, 0]),
        "identification": {"two_way": comparison.identification([100, 50, 60, 40], pool=2, chance=50)},
        "skipped": {"spice": name},
    }
    metrics = {"model": name, "dataset": name, "simulated": True, "conditions": {"averaged": condition}}
    return json.loads(json.dumps(metrics, allow_nan=False))


def render_report(tmp_path, metrics, gallery=()):
    write_report(tmp_path / "report.html", metrics, gallery)
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def test_report_embeds_every_part_in_one_file(tmp_path):
    metrics, image = build_metrics("s2"), Image.new("L", (900, 600))
    page = render_report(
        tmp_path, metrics, [GalleryItem(name, "x", "a dog", ["r"], image=image) for name in ("s1", "s2")]
    )
    cider = metrics["conditions"]["averaged"]["systems"]["model"]["mean"]["cider"]
    assert f"{cider['value']:.1f}<small>{cider['low']:.1f}–{cider['high']:.1f}" in page
    for text in ("Simulated brain data", "Shuffled brains", "CLIPScore", "73.3", "25.0%", "62.5", "Not computed"):
        assert text in page
    assert page.count("<svg") == 2  # by_confidence has a single bin, which is not plotted
    assert page.count("data:image/jpeg") == 1
    assert page.count('class="thumbnail image0"') == 2
    assert not re.search(r"(src=|href=|url\()(?!\"?(#|data:))", page)


@pytest.mark.parametrize("part", ["systems", "identification", "by_distance", "skipped"])
def test_report_renders_each_part_without_the_others(tmp_path, part):
    condition = build_metrics("s2")["conditions"]["averaged"]
    page = render_report(tmp_path, {"conditions": {"single": {part: condition[part]}}})
    assert "Single trials" in page
    assert ("<table" in page, "<svg" in page) == (
        part in ("systems", "identification"),
        part in ("systems", "by_distance"),
    )
    assert "brain data" not in page


@pytest.mark.parametrize("origin", ["real", "simulated", "unstated", None])
def test_brain_data_is_called_real_only_if_stated(tmp_path, origin):
    metrics = {"model": "m", "dataset": "d", "origin": origin, "simulated": origin == "simulated", "conditions": {}}
    assert ("real fMRI" in render_report(tmp_path, metrics)) == (origin == "real")
    assert origin is None or ("real fMRI" in format_summary(metrics)) == (origin == "real")


def test_estimates_without_intervals_are_rendered(tmp_path):
    rows = ["s"] * 2, ["x"] * 2, {"model": ["a dog", "a cat"]}
    comparison = Comparison(*rows, {"x": ["a dog"]}, ["fast"], resamples=100, units={"x": 0})
    condition = comparison.summary() | {"by_confidence": comparison.by_bin([0, 1], bins=2)}
    metrics = {"model": "m", "dataset": "d", "origin": "real", "conditions": {"single": condition}}
    for text in (render_report(tmp_path, metrics), format_summary(metrics)):
        assert "no interval" in text and "no p-value can be below 0.05" in text


def test_plots_scale_values_and_intervals_to_their_axes(tmp_path):
    low, high = {"value": 10.0, "low": 5.0, "high": 20.0}, {"value": 30.0, "low": 25.0, "high": 60.0}
    bins = [{"to": 1, "captions": 1, "systems": {"a.b": estimate}} for estimate in (low, high)]
    condition = {"systems": {"model": {"mean": {"cider": high}}}, "by_distance": {"metric": "cider", "bins": bins}}
    page = render_report(tmp_path, {"conditions": {"single": condition}})
    bars, lines = (ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.S))
    for plot, axis, expected in ((bars, "x", [25, 60]), (lines, "y", [5, 20])):
        grid = [float(line.get(f"{axis}1")) for line in plot.findall("line[@class='grid']")]
        interval = plot.find("g/line[@class='interval']")
        positions = [float(interval.get(f"{axis}{index}")) for index in (1, 2)]
        assert [60 * (x - grid[0]) / (grid[-1] - grid[0]) for x in positions] == pytest.approx(expected, abs=0.1)


def test_thumbnail_applies_exif_orientation(tmp_path):
    image, exif, buffer = Image.new("RGB", (40, 20)), Image.Exif(), io.BytesIO()
    image.paste("white", (0, 0, 20, 20))
    exif[ExifTags.Base.Orientation] = 6  # the stored left is the top
    image.save(buffer, "JPEG", exif=exif)
    page = render_report(tmp_path, {}, [GalleryItem("s1", "x", "a dog", ["r"], image=buffer.getvalue())])
    thumbnail = Image.open(io.BytesIO(base64.b64decode(re.search(r"jpeg;base64,([^)]+)", page)[1]))).convert("L")
    assert thumbnail.size == (20, 40) and thumbnail.getpixel((10, 5)) > 240 and thumbnail.getpixel((10, 35)) < 15


def test_report_escapes_markup_in_every_text(tmp_path):
    item = GalleryItem(MARKUP, MARKUP, MARKUP, [MARKUP], 1.0, 0.5, Image.new("RGB", (4, 4)))
    page = render_report(tmp_path, build_metrics(MARKUP), [item])
    assert page.count("<script") == page.count("</script") == 1
    assert html.unescape(re.search(r'<p class="caption">(.*?)</p>', page)[1]) == MARKUP


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_gallery_sorts_filters_and_paginates_in_browser(tmp_path):
    items = [GalleryItem(f"s{n % 2}", str(n), f"c{n}", [MARKUP], n, None if n == 0 else -n) for n in range(150)]
    steps = """<script>
    const snapshots = [], takeSnapshot = () =>
      snapshots.push([...document.querySelectorAll(".caption")].map((p) => p.textContent));
    const set = (name, value, event = "change") => {
      const control = document.querySelector(`[name=${name}]`);
      control.value = value; control.dispatchEvent(new Event(event)); takeSnapshot();
    };
    set("sort", "cider:-1"); set("subject", "s0"); document.querySelector(".more").click(); takeSnapshot();
    set("sort", "confidence:-1"); set("search", "C14", "input");
    document.body.textContent = JSON.stringify(snapshots);
    </script>"""
    (tmp_path / "driven.html").write_text(render_report(tmp_path, {}, items) + steps, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), "--disable-sync", f"--user-data-dir={tmp_path}/p"]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command += ["--dump-dom", (tmp_path / "driven.html").as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert "<title>Caption evaluation" in page
    expected = [range(149, 89, -1), range(148, 28, -2), range(148, -1, -2), range(2, 122, 2), [14, *range(140, 150, 2)]]
    assert json.loads(re.search(r"<body>(.*)</body>", page, re.S)[1]) == [[f"c{n}" for n in row] for row in expected]


@pytest.mark.parametrize(
    ("shuffled", "p_value", "outcome"),
    [
        (50, 0.01, "scored higher than"),
        (50, 0.2, "did not score reliably higher than"),
        (60, 1.0, "scored no higher than"),
        (70, 0.2, "scored lower, though not reliably, than"),
        (70, 0.01, "scored lower than"),
    ],
)
def test_headline_states_wins_and_losses(tmp_path, shuffled, p_value, outcome):
    def build_scores(two_way, cider):
        values = {"caption_two_way": two_way, "cider": cider}
        mean = {name: {"value": value, "low": 0, "high": 99, "p_value": p_value} for name, value in values.items()}
        return {"mean": mean, "subjects": {}}

    rows = {"model": (60, 20), "shuffled": (shuffled, 10), "constant": (50, 30), "ridge_nearest": (55, 15)}
    condition = {"systems": {name: build_scores(*row) for name, row in rows.items()}, "captions": 9, "stimuli": 9}
    metrics = {"model": "m", "dataset": "d", "origin": "real", "conditions": {"averaged": condition | {"skipped": {}}}}
    headline = format_summary(metrics).splitlines()[0]
    assert headline.startswith(f"The model {outcome} its own shuffled control: 60.0 against {shuffled}.0")
    assert "“Ridge, nearest caption”: 60.0 against 55.0" in headline
    assert "“Best constant sentence”: 20.0 against 30.0 (CIDEr" in headline
    assert headline in render_report(tmp_path, metrics)
