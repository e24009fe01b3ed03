"""The pages' routes. Each module has a `router`, and a line in `app.PAGES`."""
