"""Self-contained pages: a run's `report.html`, a comparison, an explanation."""
