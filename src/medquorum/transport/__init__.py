"""An ordered log, a channel beside it and blob exchange. None of them is trusted."""
