"""The report and the model card."""

from html import escape

from medquorum.report.results import Results


def render(results: Results) -> dict[str, bytes]:
    text = escape(str(results.metrics)).encode()
    return {"report.html": text, "model-card.md": text}
