"""Attacks and faults for simulations. A real site never imports this package."""
