"""Reports: from run folders alone to a page, figures and tables. Nothing here loads PyTorch."""
