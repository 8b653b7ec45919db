"""The `Report`, and how it is shown: as a table, Markdown, plots and a model card."""
