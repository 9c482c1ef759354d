"""Keys, sealing, hashes and secret sharing."""
