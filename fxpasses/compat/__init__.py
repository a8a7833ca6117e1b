"""Every private API of torch's or Triton's that fxpasses uses or patches, a file for each.

A file says what it needs, why, on which versions, how that is probed, and what happens when the probe fails.
"""
