"""The one reader for CSV tables, as people and spreadsheets really save them."""
