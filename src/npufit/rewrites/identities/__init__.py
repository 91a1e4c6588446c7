"""One module per operator family. Every module here is found and imported by itself."""
