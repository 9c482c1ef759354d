"""One site's files: reading, checking, splitting and encoding them."""
