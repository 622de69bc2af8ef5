"""Running a model: generating outputs, and reading their states."""
