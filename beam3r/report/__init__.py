"""One self-contained HTML page about a dose. Python computes every figure; the page's scripts only draw."""

from beam3r.report.page import write_page, write_report
from beam3r.report.study import Study

__all__ = ["Study", "write_page", "write_report"]
