"""How fxpasses tells its users things: warnings, counters, progress bars and plain records. None needs torch."""
