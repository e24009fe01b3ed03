"""Turns reports into lines of text for the terminal."""
