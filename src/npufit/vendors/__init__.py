"""The built-in vendors. Each is one folder."""
