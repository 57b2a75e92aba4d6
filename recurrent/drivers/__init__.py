"""`scan` runs any cell function. `unroll` runs a `Cell`, and hoists what it can."""
