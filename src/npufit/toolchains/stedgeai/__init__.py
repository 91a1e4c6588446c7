"""ST Edge AI Core: its adapter, and the readers of its reports and validation files."""
