"""One module for each verb that needs a model."""
