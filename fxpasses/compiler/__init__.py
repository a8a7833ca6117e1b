"""Runs the stages in order, plans buffers, caches and reports. Start reading at `pipeline`."""
