"""The private sum, and the other things that sites do in step."""
