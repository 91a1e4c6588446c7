"""What every toolchain shares: the base class, child processes, --runner, and the reading of logs."""
