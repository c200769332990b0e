"""Moved."""

from topodiag.report.spec import check_spec as check_spec
from topodiag.report.spec import make_signoff_view as make_signoff_view
from topodiag.report.spec import make_view as make_view
