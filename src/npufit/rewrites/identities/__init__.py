"""A folder for each family of operators. Every module in them is found and imported by itself."""
