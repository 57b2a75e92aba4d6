"""One file a cell: the forward step above its hand-rolled gradient."""
