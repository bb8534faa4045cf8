"""The monitor of each host: heartbeats, stalls and `rondel status`. It never imports torch."""
