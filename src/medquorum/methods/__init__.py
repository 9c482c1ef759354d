"""What sites compute together, written over the collectives."""
