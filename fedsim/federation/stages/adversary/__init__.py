"""Byzantine clients, for a robust method to withstand."""
