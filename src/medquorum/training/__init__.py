"""One site's local training."""
