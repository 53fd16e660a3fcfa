"""Runs a user's file, as far as its class needs."""
