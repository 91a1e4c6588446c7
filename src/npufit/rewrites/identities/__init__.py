"""A file or a folder for each family of operators. Every module here is found and imported by itself."""
