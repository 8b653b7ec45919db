"""One training run: it turns the settings into methods, calls their hooks, and resumes and reports."""
