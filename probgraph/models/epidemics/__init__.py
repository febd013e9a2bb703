"""Epidemics: compartments declared once, then solved or simulated, observed and forecast."""
