"""All SQL. SQLite and PostgreSQL behave alike."""
