"""Builds the ruleset from the built-in files and a site's folders, and checks it."""
