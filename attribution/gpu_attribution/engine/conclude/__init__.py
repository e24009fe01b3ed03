"""Turns the rulings into a diagnosis: the verdict, its confidence, the symptoms and the coverage."""
