"""Moved."""

from topodiag.topology.route_survey import EXAMPLES as EXAMPLES
from topodiag.topology.route_survey import Survey as Survey
from topodiag.topology.route_survey import survey_of as survey_of
