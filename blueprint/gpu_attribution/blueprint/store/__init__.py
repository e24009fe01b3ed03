"""The database: its schema, its migrations and all SQL, for SQLite and PostgreSQL alike."""
