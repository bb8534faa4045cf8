"""Authenticated connections, the key-value store on top of them, and the address probe."""
