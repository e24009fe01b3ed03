"""The tables of the configuration file, as pydantic models."""
