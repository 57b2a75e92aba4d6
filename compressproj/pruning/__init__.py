"""When to prune (schedules), what (grid, masks), and the step that does it (updates)."""
