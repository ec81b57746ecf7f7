"""`gkd report`: one self-contained HTML file."""

from importlib import resources
from typing import Any

import jinja2

from gkd_offline.errors import GkdError
from gkd_offline.files import refuse_foreign, write_bytes
from gkd_offline.reporting import charts
from gkd_offline.reporting.costs import Costs
from gkd_offline.reporting.findings import Findings
from gkd_offline.reporting.galleries import feature_gallery, prediction_gallery
from gkd_offline.reporting.tables import make_tables
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import REPORT_SIGNATURE, ReportSettings
from gkd_offline.units import human_bytes, human_time


@command(ReportSettings, "runs")
def report(settings: ReportSettings) -> dict[str, Any]:
    """Write accuracy against cost, scores, confusions, curves and pictures into one HTML file."""
    if settings.out.suffix not in (".html", ".htm"):
        raise GkdError(f"--out {settings.out} must end in .html.")
    refuse_foreign(settings.out, REPORT_SIGNATURE)
    findings = Findings()
    for path in settings.runs:
        findings.add(path)
    costs = Costs(settings.code)
    sections = [
        {"table": table, **costs.of(table), "predictions": prediction_gallery(table, settings.pictures, settings.code)}
        for table in make_tables(findings)
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(bytes=human_bytes, time=human_time)
    template = environment.from_string(
        resources.files("gkd_offline.reporting").joinpath("report.html").read_text("utf-8")
    )
    page = template.render(
        title=", ".join(findings.titles) or "gkd-offline report",
        notes=findings.notes,
        stages=findings.stages,
        charts=charts.training_charts(findings),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        features=feature_gallery(findings, settings.pictures),
        sections=sections,
        unscored=findings.unscored(),
    )
    write_bytes(settings.out, page.encode(errors="replace"))
    return {"report": str(settings.out), "runs": len(findings.runs), "unscored": list(findings.unscored())}
