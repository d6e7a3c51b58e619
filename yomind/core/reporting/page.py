"""Render a template into one HTML file."""

import operator
from pathlib import Path

import jinja2

from dataset_scripts.atomic import write_atomically
from yomind.core.reporting.formatting import compute_ticks, format_interval

ORIGIN_LABELS = {"real": "real fMRI", "simulated": "simulated fMRI", "unstated": "fMRI of unstated origin"}


def write_page(path: Path, template: Path, **context: object) -> None:
    """Render `template`, escaping all text in `context`.

    The base template reads optional names: `origin` (as in `PreparedDataset`) or a true `simulated` labels the brain
    data, and `thumbnails` is a `Thumbnails` whose images the page shows.
    """
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["get_item"] = operator.getitem
    environment.globals.update(compute_ticks=compute_ticks, format_interval=format_interval)
    html = environment.get_template(template.name).render(context)
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8", errors="replace")
