"""The data folder and its SQLite files: alerts.db, history.db and cards.db."""
