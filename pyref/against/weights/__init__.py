"""Draws a reference's weights, and pairs them with a candidate's."""
