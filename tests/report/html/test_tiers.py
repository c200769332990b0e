"""The picture of a fabric whose hosts are not all on leaves, nor all its leaves over hosts."""

import pytest

from tests.importers.wiring.exports import wired
from tests.report.examples import audit_of
from tests.topology.test_fabric import CLOS, EMPTY_LEAF, STRAY_HOST

pytestmark = pytest.mark.browser


def test_every_switch_is_drawn_once(show):
    topology = wired(CLOS + STRAY_HOST + EMPTY_LEAF)
    picture = show(audit_of(topology)).locator('svg[aria-label="The fabric, in tiers"]')
    drawn = picture.locator("text").all_text_contents()
    assert [drawn.count(switch.name) for switch in topology.switches] == len(topology.switches) * [1]
