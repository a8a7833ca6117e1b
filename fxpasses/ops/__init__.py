"""Ops by name, the ops that the user cuts at, and the one table of what each op does. Nothing here knows FX."""
