"""A fit as one self-contained HTML page, with no scripts or external resources."""

import base64
import html
import io
import warnings
from collections.abc import Sequence
from importlib.metadata import version

lazy from matplotlib import rc_context

from fastirl.base.plot_specs import PlotSpec
from fastirl.report.plots import create_figure
from fastirl.report.summary import FitSummary
from fastirl.report.tables import format_summary_html

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLESHEET = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
p { max-width: 46rem; margin: .4rem 0 }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1.2rem 0;
        font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #ddd }
th { border-bottom-color: #444; white-space: nowrap }
section { display: grid; gap: 1.5rem; margin: 2rem 0; align-items: start;
          grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
img { width: 100%; max-width: 40rem; break-inside: avoid }
footer { color: #666; font-size: .85rem }
"""


def render_html_report(
    title: str, summary: FitSummary, plots: Sequence[tuple[PlotSpec, str]]
) -> str:
    """Return the HTML page for `summary` and `plots`, each of which is a (spec, note) pair."""
    images = "\n".join(_render_image_tag(spec, note) for spec, note in plots)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(title)}</title>
<style>{_STYLESHEET}</style>
</head>
<body>
<h1>{html.escape(title)}</h1>
{format_summary_html(summary)}
<section>
{images}
</section>
<footer>fastirl {version("fastirl")}</footer>
</body>
</html>
"""


def _render_image_tag(spec: PlotSpec, note: str) -> str:
    buffer = io.BytesIO()
    # Keep text as text, so that the browser supplies glyphs that Matplotlib's fonts lack.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastirl"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = create_figure(spec, note, use_pyplot=False)
        # `savefig` would render the figure a second time to compute the layout.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<img alt="{html.escape(f"{spec.title} {note}".strip())}" src="{source}">'
