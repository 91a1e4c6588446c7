"""What a real toolchain did, set beside what the rules predict."""
