"""The built-in vendors, one folder each. Nothing imports them: npufit.plugins finds the `vendor` of each."""
