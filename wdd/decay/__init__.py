"""The arithmetic of weight decay: rules, schedules, conversion and forecast. Nothing here imports torch."""
