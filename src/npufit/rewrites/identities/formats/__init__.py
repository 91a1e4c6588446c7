"""Contrib operators, QOperator form and the gaps in a QDQ model."""
