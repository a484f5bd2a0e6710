"""Messages to token ids and back, in the model's own template."""
