"""The `betahat` command."""
