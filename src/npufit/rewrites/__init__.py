"""Identities between operators, and the engine that wires them into a graph and checks them. They know no target."""
