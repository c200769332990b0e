"""What a round of ping-pongs adds to the record of its pairs."""

from dataclasses import dataclass

from topodiag.arrays import Bools, Floats


@dataclass(frozen=True)
class LatencyColumns:
    """Microseconds one way, which is half a round trip, by row. All are 0 where the pair never finished."""

    median_us: Floats
    fast_us: Floats
    """The time that the fastest tenth of the messages kept to."""
    cpu_wait_us: Floats
    """How long the two ranks waited for a CPU, for each message. Negative where a kernel does not say."""

    def rows(self, keep: Bools) -> "LatencyColumns":
        """Return some of the rows."""
        return LatencyColumns(self.median_us[keep], self.fast_us[keep], self.cpu_wait_us[keep])
