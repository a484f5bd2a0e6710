"""The decoder, its layers, and its weights in Hugging Face's format."""
