"""Signed entries, blocks, finality, the rules, and the replica that follows them."""
