"""The data folder and its two SQLite files, alerts.db and history.db."""
