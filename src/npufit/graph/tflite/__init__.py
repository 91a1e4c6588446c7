"""The TFLite front end. Only the loader imports it, and only for a file with TFLite's identifier."""
