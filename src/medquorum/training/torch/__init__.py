"""One site's training of a PyTorch model. Import it only after `medquorum.models.torch`."""
