"""Contenders, and their trials in child processes."""
