"""A package whose modules import each other in both ways."""
