"""Running a task: its settings, its training loop and its run folder."""
