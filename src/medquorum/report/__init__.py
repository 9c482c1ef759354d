"""Renders a run for people."""

from medquorum.report.page import render
from medquorum.report.results import Results

__all__ = ["Results", "render"]
