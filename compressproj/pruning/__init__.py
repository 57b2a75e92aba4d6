"""Schedules, scores, budgets, masks and regrowth: functions of tensors."""
