"""TI's TIDL: its adapters, and the readers of its logs, artifacts and traces."""
