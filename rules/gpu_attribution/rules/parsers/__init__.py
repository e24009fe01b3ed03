"""Parsers for the formats of evidence: line prefixes, log formats, error codes, dumps and the output of tools."""
