"""A real site: its home folder, what its operator decides, and the service that acts on that."""
