"""`fxpasses.rewrite`. See `rule` for the steps."""
