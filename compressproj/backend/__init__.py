"""The three paths on which a product can run, and the choice among them."""
