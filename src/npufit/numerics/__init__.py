"""Reference runs, sample inputs and measures of error."""
