"""This package describes and loads models: their settings, families, sizes and tokenisation."""
