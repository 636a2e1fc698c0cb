"""Plots of any fit."""
