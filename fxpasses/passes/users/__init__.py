"""Users' own passes: running them, checking them, and keying them for the cache."""
