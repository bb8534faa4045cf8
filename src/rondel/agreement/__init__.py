"""How ranks agree on each call before its data moves. It has no torch, since the monitors run it too."""
