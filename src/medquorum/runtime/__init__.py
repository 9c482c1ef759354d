"""Reads a study and wires the parts into a simulation, a site or an audit."""
