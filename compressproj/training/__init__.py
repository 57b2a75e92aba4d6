"""Advances the schedules of a model while it trains, with the optimizer's state."""
