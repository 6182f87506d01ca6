"""History as charts, drawn from SQLite or through PromQL."""
