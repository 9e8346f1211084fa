"""Writing a run's episodes, model or tasks in other tools' formats."""
