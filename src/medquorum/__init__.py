"""Hospitals train one model together while patient records stay where they are."""
