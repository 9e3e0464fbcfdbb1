"""Models of Hugging Face, timm and torchvision, with their heads fitted to the data."""
