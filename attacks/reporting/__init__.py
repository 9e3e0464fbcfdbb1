"""An attack's results for its reader: words, pictures and files."""
