"""This machine: its cores, network interfaces and processes."""
