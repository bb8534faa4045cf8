"""Counts the bytes that leave a host of the test cluster.

Its links reorder packets, the more so under load. TCP takes that for loss and resends, now and then a third
of a large message. That is not the sender's doing, so it is not counted.
"""

from pathlib import Path

from rondel.runtime import job

_SEGMENT = 1448  # the payload of a full Ethernet frame


def resent(snmp):
    """From the text of a host's /proc/net/snmp."""
    names, counts = (line.split() for line in snmp.splitlines() if line.startswith("Tcp:"))
    return _SEGMENT * int(counts[names.index("RetransSegs")])


def sent():
    """By this rank's host so far, over the job's interface."""
    counter = Path("/sys/class/net", job.current.info.interface, "statistics/tx_bytes")
    return int(counter.read_text()) - resent(Path("/proc/net/snmp").read_text())
